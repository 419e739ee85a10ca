from typing import Annotated

from typer import Context, Option

from unmask.cli import options
from unmask.runtime import DEFAULT_MODEL


def serve(
    command: Context,
    model: options.ModelOption = DEFAULT_MODEL,
    host: Annotated[str, Option(help="Anyone who can reach this address can use the model.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    decoding: options.DecodingOption = "auto",
    denoiser: options.DenoiserOption = None,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = None,
    prefix_cache_mb: Annotated[int | None, Option(help="Kept for finished requests' prefixes.  [default: 64]")] = None,
) -> None:
    """Answer OpenAI-style requests over HTTP."""
    from unmask.server.listen import Port

    claimed = Port(host, port)
    runtime = options.open_runtime(command)
    options.say(*runtime.describe())
    claimed.serve(runtime, on_ready=lambda: options.say(f"Ready at {claimed.url}/v1"))
