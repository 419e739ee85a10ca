import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from unmask.building.asking import Author, Said
from unmask.building.loop import Builder
from unmask.building.output import PageFile
from unmask.cli import options
from unmask.cli.terminal import source
from unmask.cli.terminal.view import View, remark
from unmask.errors import UnmaskError
from unmask.measure.browser import check_confinement, find_chromium
from unmask.measure.quality.task import require

_HAS_PROBLEMS = 3  # as an exit status; 1 is an error, and 2 a wrong option


def build(
    command: Context,
    prompt: Annotated[str, Argument(help="The page to write.", show_default=False)],
    out: Annotated[Path, Option(metavar="FILE", help="Holds the best version so far.")] = Path("page.html"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
    rounds: Annotated[int, Option(min=1, help="Most versions to try, the first included.")] = 3,
    model: options.ModelOption = None,
    revision: options.RevisionOption = None,
    url: source.UrlOption = None,
    api_key: source.KeyOption = None,
    max_tokens: Annotated[int, Option(help="Of one answer. A page that is cut off is continued.")] = 4096,
    temperature: Annotated[float, Option(help="0 is greedy; raise it to get another page.")] = 0,
    seed: int | None = None,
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
    """Write a web page, run it, and fix what fails.

    \b
      unmask build "A to-do list" --out todo.html
      unmask build "A bouncing ball" --url http://127.0.0.1:8000
    """
    if not prompt.strip():
        raise UnmaskError("The prompt is empty; say what page to write.")
    file = PageFile(out, overwrite)
    require("playwright", "build", "build")
    chromium = find_chromium()
    check_confinement()

    from unmask.building.checks import problems_of

    author = Author(functools.partial(_ask, source.open_source(command)), prompt)
    builder = Builder(author, functools.partial(problems_of, chromium), file.write, functools.partial(remark, style=""))
    try:
        best = builder.build(rounds)
    except (KeyboardInterrupt, UnmaskError):
        if file.is_written:
            remark(f"{file.path} holds the best version so far.", "")
        raise
    if best.problems:
        remark(f"{file.path} holds the best version, that of round {best.round}. It still has problems.", "yellow")
        raise Exit(_HAS_PROBLEMS)
    remark(f"{file.path} is ready: the checks found no problem.", "green")


def _ask(answers: source.AnswerSource, messages: Sequence[Mapping[str, str]], **settings: Any) -> Said:
    usual = answers.settings
    most = min(usual["max_tokens"], settings.get("max_tokens", usual["max_tokens"]))
    answers.settings = usual | settings | {"max_tokens": most, "reasoning_effort": "instant"}
    view = View()
    try:
        ending = view.show(answers, messages)
    finally:
        answers.settings = usual
    return Said(view.text, ending.reason == "stop")
