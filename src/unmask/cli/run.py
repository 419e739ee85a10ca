import io
import re
import sys
from typing import Annotated

from typer import Argument, Context, Option

from unmask.cli import options
from unmask.model import Model
from unmask.request import Settings, parse
from unmask.runtime import DEFAULT_MODEL

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(
    command: Context,
    prompt: Annotated[str, Argument(help="What to ask.")],
    model: options.ModelOption = DEFAULT_MODEL,
    max_tokens: Annotated[int | None, Option(help="Until the answer ends if left out.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.  [default: 0.75]")] = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="Ends the answer; may be repeated.")] = None,
    decoding: options.DecodingOption = "auto",
    denoiser: options.DenoiserOption = None,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = None,
) -> None:
    """Answer one prompt."""
    settings = options.given(command, Settings)
    parse(Settings, settings)  # before a model is downloaded
    runtime = options.open_runtime(command)
    options.say(*runtime.describe())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")

    chat = runtime.tokenizer.template.exists
    with Model(runtime).stream([{"role": "user", "content": prompt}] if chat else prompt, **settings) as stream:
        for chunk in stream:
            # A model must not be able to send the terminal commands.
            print(_CONTROL.sub("", chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True)
        reply = stream.reply()
    print(flush=True)
    tokens, seconds = reply.usage.completion_tokens, (reply.timings.prompt_ms + reply.timings.decode_ms) / 1000
    options.say(f"{tokens} tokens, {tokens / seconds:.0f} a second, {reply.tokens_per_pass:.2f} a pass")
