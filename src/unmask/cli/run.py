import re
import sys
from typing import Annotated

from typer import Argument, Context, Option

from unmask.cli import options
from unmask.cli.chat import converse
from unmask.cli.terminal import source
from unmask.cli.terminal.piped import piped_text
from unmask.errors import UnmaskError
from unmask.library import names, records
from unmask.library.catalogue import entry_for
from unmask.loading import hub
from unmask.loading.converted import find_converted

_HUB_NAME = re.compile(r"[A-Za-z][\w.-]*/[A-Za-z][\w.]*[-\d][\w.:@-]*")  # unlike "and/or" or "km/h"


def run(
    command: Context,
    model_argument: options.ModelArgument = None,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Standard input is added after it.", show_default=False)
    ] = None,
    model: options.ModelOption = None,
    revision: options.RevisionOption = None,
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
    compile: options.CompileOption = False,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = None,
) -> None:
    """Answer one prompt. With a model and no prompt, chat.

    \b
      unmask run "Why is the sky blue?"
      unmask run smollm2:360m "Why is the sky blue?"
      unmask run "Summarise this:" < notes.txt > summary.txt
      unmask run "Name three rivers." --url http://127.0.0.1:8000
    """
    from unmask.cli.terminal.view import View

    if prompt is None and model_argument is not None and (model or not _is_model(model_argument)):
        prompt = command.params.pop("model_argument")
    if prompt is None and options.named_model(command) and sys.stdin and sys.stdin.isatty():
        converse(command)
        return
    piped = piped_text()
    asked = "\n\n".join(part for part in (prompt or "", piped) if part.strip() not in ("", "-"))
    if not asked:
        raise UnmaskError("There is no prompt; give one as an argument or on standard input.")
    View().show(source.open_source(command), [*source.opening(system), {"role": "user", "content": asked}])


def _is_model(word: str) -> bool:
    """Of an argument that stands alone."""
    name = names.in_full(word)
    is_known = entry_for(name) or names.find(word, records.read_all()[0]) or _HUB_NAME.fullmatch(name)
    is_gguf = word.endswith(".gguf") and hub.is_local(word)
    return bool(is_known or is_gguf or find_converted(word) or (word and hub.is_local(f"{word}/config.json")))
