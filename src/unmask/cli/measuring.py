"""What `bench` and `eval` share. An endpoint's options are given once for all endpoints, or once for each."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from unmask.errors import UnmaskError
from unmask.progress import say

if TYPE_CHECKING:
    from unmask.measure.endpoint import Endpoint

Each = list[str] | None
UrlOption = Annotated[Each, Option(metavar="URL/v1", help="May be repeated. If left out, a local server is started.")]
ModelOption = Annotated[Each, Option(metavar="NAME", help="If left out, the one that the endpoint serves.")]
ExtraOption = Annotated[Each, Option(metavar="JSON", help="Fields for every request; null removes one of ours.")]
KeyOption = Annotated[
    Each, Option(metavar="VARIABLE", help="Holds the key, or 'none'.  [default: UNMASK_API_KEY, on this machine only]")
]
NameOption = Annotated[Each, Option(metavar="TEXT", help="What to call the endpoint in the results.")]
HardwareOption = Annotated[Each, Option(metavar="TEXT", help="What it runs on, for the record.")]
PriceOption = Annotated[Each, Option(metavar="IN,OUT", help="Of a million tokens; gives the cost of a task.")]
TokenizerOption = Annotated[str, Option(metavar="NAME_OR_FOLDER", help="Recounts every endpoint's answers.")]
TimeoutOption = Annotated[float, Option(metavar="SECONDS", help="For a request, retries included.")]
StallOption = Annotated[float, Option(metavar="SECONDS", help="For a request's silence.")]
RetriesOption = Annotated[int, Option(min=0, max=10, help="After a 429, a 5xx or a lost connection.")]
OutOption = Annotated[Path, Option(metavar="FILE", help="The results; a CSV is written beside them.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Allow replacing the files of an earlier run.")]
ThreadsOption = Annotated[int | None, Option(min=1, help="For the server that is started without --url.")]

MAX_AT_ONCE = 512
TOKENIZER = "HuggingFaceTB/SmolLM2-360M-Instruct"  # not the default model: results of any date must be comparable


def endpoints(command: Context) -> list["Endpoint"]:
    from unmask.measure import validity
    from unmask.measure.endpoint import describe

    if command.params["threads"] and command.params["url"]:
        raise UnmaskError("--threads is for the server that is started without --url; leave one of them out.")
    names = ("url", "model", "extra", "key_env", "name", "hardware", "price")
    described = describe(**{name: command.params[name] or () for name in names})
    for endpoint in described:
        try:
            validity.check_request(endpoint.extra)
        except ValueError as error:
            raise UnmaskError(f"--extra has a broken schema ({error}).") from None
    return described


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
