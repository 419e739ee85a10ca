"""What `bench` and `eval` share. An endpoint's options are given once for all endpoints, or once for each."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from unmask.cli.options import say
from unmask.errors import UnmaskError

if TYPE_CHECKING:
    from unmask.measure.endpoint import Endpoint

Each = list[str] | None
UrlOption = Annotated[Each, Option(metavar="URL/v1", help="May be repeated. If left out, a local server is started.")]
ModelOption = Annotated[Each, Option(metavar="NAME", help="If left out, the one that the endpoint serves.")]
ExtraOption = Annotated[Each, Option(metavar="JSON", help="Fields for every request; null removes one of ours.")]
KeyOption = Annotated[
    Each, Option(metavar="VARIABLE", help="The variable that holds the key, or 'none'.  [default: UNMASK_API_KEY]")
]
NameOption = Annotated[Each, Option(metavar="TEXT", help="What to call the endpoint in the results.")]
HardwareOption = Annotated[Each, Option(metavar="TEXT", help="What it runs on, for the record.")]
PriceOption = Annotated[Each, Option(metavar="IN,OUT", help="Of a million tokens; gives the cost of a task.")]
TokenizerOption = Annotated[str, Option(metavar="NAME_OR_FOLDER", help="Recounts every endpoint's answers.")]
TimeoutOption = Annotated[float, Option(metavar="SECONDS", help="For a request, retries included.")]
StallOption = Annotated[float, Option(metavar="SECONDS", help="For a request's silence.")]
RetriesOption = Annotated[int, Option(min=0, max=10, help="After a 429, a 5xx or a lost connection.")]
OutOption = Annotated[Path, Option(metavar="FILE", help="The results; a CSV is written beside them.")]

MAX_AT_ONCE = 512
TOKENIZER = "HuggingFaceTB/SmolLM2-360M-Instruct"  # not the default model: results of any date must be comparable


def endpoints(command: Context) -> list["Endpoint"]:
    from unmask.measure.endpoint import describe

    names = ("url", "model", "extra", "key_env", "name", "hardware", "price")
    return describe(**{name: command.params[name] or () for name in names})


def check_out(out: Path, suffix: str) -> None:
    if out.is_dir() or out.suffix.lower() == ".csv":
        raise UnmaskError(f"--out must name the {suffix} file, and the CSV is written beside it; correct it.")


@contextlib.contextmanager
def interruptible(advice: str) -> Iterator[None]:
    """Told to stop in either way, a run saves what it has and stops the server that it started."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        say(f"Interrupted. {advice}")
        raise Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)
