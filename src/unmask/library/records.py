"""What the library knows of each installed model: one small JSON file, which is read without opening the model."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from unmask import system
from unmask.errors import UnmaskError

FORMAT_VERSION = 1
_FORMAT = "unmask-library-model"


@dataclass(frozen=True)
class Card:
    """What a model is and can do, as it was found when it was loaded."""

    name: str
    family: str
    parameters: int
    file_bytes: int  # of its weights, as they were published
    modified_at: int
    quantisation: str | None  # of a GGUF file
    weights: str  # as it runs
    memory: int  # for its weights, its drafter and a short context
    context: int
    decoding: str
    decodings: Sequence[str]
    drafter: str | None
    abilities: Sequence[str]  # of chat, thinking, images, decisions and fill
    fingerprint: str
    note: str | None


@dataclass(frozen=True)
class Part:
    """The files of a model, or of its drafter."""

    name: str
    place: str  # by which its packed weights are named
    downloaded: Sequence[str]  # in the hub's cache. The user's own files are never listed, so never deleted
    packed: Sequence[str]


@dataclass(frozen=True)
class Record:
    card: Card
    source: str  # a hub name with its commit, or an absolute path
    options: dict[str, Any]  # that it is loaded with
    weight_files: Sequence[str]
    parts: Sequence[Part]

    @property
    def name(self) -> str:
        return self.card.name

    @property
    def is_whole(self) -> bool:
        """Another program may have cleared the hub's cache, or the user moved a file."""
        return all(Path(file).exists() for file in self.weight_files)

    def disk_bytes(self) -> int:
        """A drafter that two models share counts for both."""
        listed = (file for part in self.parts for file in (*part.downloaded, *part.packed))
        return size_of(map(Path, (*self.weight_files, *listed)))

    def save(self) -> None:
        from unmask.storage import replacing  # which imports NumPy

        with replacing(path_of(self.name)) as file:
            file.write(json.dumps({"format": _FORMAT, "version": FORMAT_VERSION, **asdict(self)}, indent=1).encode())


def folder() -> Path:
    return system.home() / "library"


def path_of(name: str) -> Path:
    return folder() / f"{quote(name.lower(), safe='')}.json"


def read_all() -> tuple[list[Record], list[UnmaskError]]:
    """The records by name, and what is wrong with those that cannot be read."""
    records = []
    faults = []
    for path in sorted(folder().glob("*.json")):
        try:
            records.append(_read(path))
        except UnmaskError as fault:
            faults.append(fault)
    return records, faults


def installed() -> list[Record]:
    return [record for record in read_all()[0] if record.is_whole]


def size_of(files: Iterable[Path]) -> int:
    """Links to one file count once."""
    total = 0
    for file in {file.resolve() for file in files}:
        with contextlib.suppress(OSError):
            total += file.stat().st_size
    return total


def rounded_count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"


def _read(path: Path) -> Record:
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format") != _FORMAT:
            raise ValueError("it is some other file")
        if (version := fields.pop("version")) != FORMAT_VERSION:
            raise UnmaskError(f"{path} has format version {version}; upgrade unmask to open it.")
        return Record(**fields | {"card": Card(**fields["card"]), "parts": [Part(**part) for part in fields["parts"]]})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UnmaskError(f"{path} is damaged; delete it, and pull {unquote(path.stem)} again.") from error
