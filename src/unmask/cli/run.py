from typing import Annotated

from typer import Argument, Context, Option

from unmask.cli import options
from unmask.cli.terminal import source
from unmask.cli.terminal.piped import piped_text
from unmask.errors import UnmaskError
from unmask.frontend.runtime import DEFAULT_MODEL


def run(
    command: Context,
    prompt: Annotated[str, Argument(help="What to ask. Standard input is added after it.", show_default=False)] = "",
    model: options.ModelOption = DEFAULT_MODEL,
    url: source.UrlOption = None,
    api_key: source.KeyOption = None,
    system: source.SystemOption = None,
    max_tokens: source.MaxTokensOption = None,
    temperature: source.TemperatureOption = None,
    reasoning_effort: source.EffortOption = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="Ends the answer; may be repeated.")] = None,
    variant: options.VariantOption = None,
    decoding: options.DecodingOption = "auto",
    draft_model: options.DraftModelOption = None,
    denoiser: options.DenoiserOption = None,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = None,
) -> None:
    """Answer one prompt.

    \b
      unmask run "Why is the sky blue?"
      unmask run "Summarise this:" < notes.txt > summary.txt
      unmask run "Name three rivers." --url http://127.0.0.1:8000
    """
    from unmask.cli.terminal.view import View

    piped = piped_text()
    asked = "\n\n".join(part for part in (prompt, piped) if part.strip() not in ("", "-"))
    if not asked:
        raise UnmaskError("There is no prompt; give one as an argument or on standard input.")
    View().show(source.open_source(command), [*source.opening(system), {"role": "user", "content": asked}])
