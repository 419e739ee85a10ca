import io
import sys
from typing import Annotated

from typer import Argument, Context, Option

from unmask.cli import options
from unmask.cli.terminal.piped import piped_text
from unmask.frontend.blanks import Fill
from unmask.model import Model
from unmask.progress import say
from unmask.request import parse


def fill(
    command: Context,
    text: Annotated[
        str, Argument(help="With ___ for each blank. Standard input if left out.", show_default=False)
    ] = "",
    model: Annotated[
        str, Option(metavar="NAME_OR_PATH", help="One that sees both sides of a blank.")
    ] = "smol-diffusion",
    revision: options.RevisionOption = None,
    max_tokens: Annotated[int | None, Option(help="For each blank.  [default: 8]")] = None,
    temperature: Annotated[float | None, Option(help="[default: 0]")] = None,
    seed: int | None = None,
    block_length: Annotated[int | None, Option(help="How many open places are worked on together.")] = None,
    threshold: Annotated[float | None, Option(help="A pass fills every place that is surer than this.")] = None,
    variant: options.VariantOption = None,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    compile: options.CompileOption = False,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = None,
) -> None:
    """Fill the blanks in a text.

    \b
      unmask fill "The capital of ___ is Paris."
    """
    from unmask.cli.terminal.view import harmless

    asked = options.given(command, Fill)
    asked |= {"text": text or piped_text(), "diffusion": {"block_length": block_length, "threshold": threshold}}
    parse(Fill, asked)  # before a model is downloaded
    runtime = options.open_runtime(command)
    say(*runtime.describe())
    filled = Model(runtime).fill(**asked).text
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    print(harmless(filled) if sys.stdout.isatty() else filled)
