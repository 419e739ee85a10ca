"""Which model a name means."""

import re
from collections.abc import Iterable
from pathlib import Path

from unmask.library.catalogue import entry_for
from unmask.library.records import Record

# Safe to paste into a shell, and no path.
NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?(:\w[\w.-]{0,95})?", re.ASCII)
_HUB_PREFIX = re.compile(r"^(https://)?(hf|huggingface)\.co/")


def in_full(asked: str) -> str:
    """Without what Ollama's users add to a name, and with the hub's name for one of the catalogue's."""
    name = _HUB_PREFIX.sub("", asked).removesuffix(":latest")
    entry = entry_for(name)
    return entry.source if entry else name


def in_command(asked: str) -> str:
    """As it may stand in a command that the user is told to run."""
    name = in_full(asked)
    return name if NAME.fullmatch(name) else "MODEL"


def how_to_pull(asked: str) -> str:
    return f"run `unmask pull {in_command(asked)}`"


def match(asked: str, names: Iterable[str]) -> str | None:
    """In any case of letters. The owner may be left out, unless two owners have a model of that name."""
    by_lower = {name.lower(): name for name in names}
    wanted = in_full(asked).lower()
    if exact := by_lower.get(asked.lower()) or by_lower.get(wanted):
        return exact
    ownerless = [name for lower, name in by_lower.items() if lower.rpartition("/")[2] == wanted]
    return ownerless[0] if len(ownerless) == 1 else None


def find(asked: str, records: Iterable[Record]) -> Record | None:
    by_name = {record.name: record for record in records}
    return by_name.get(match(asked, by_name) or "")


def find_by_path(path: str, records: Iterable[Record]) -> Record | None:
    return next((record for record in records if record.source == absolute(path)), None)


def absolute(path: str | Path) -> str:
    """A link to a file keeps its own name, by which the other parts of a split GGUF are found."""
    place = Path(path).expanduser()
    return str(place.resolve() if place.is_dir() else place.parent.resolve() / place.name)
