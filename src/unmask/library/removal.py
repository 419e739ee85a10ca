"""Deletes a model's files, and no others: the hub's cache is shared with other programs."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from unmask.backends.native.packed_cache import files_at
from unmask.errors import UnmaskError
from unmask.library import names, records
from unmask.library.marks import user_of
from unmask.library.records import Part, Record
from unmask.loading import hub, hub_cache


@dataclass(frozen=True)
class Removal:
    name: str
    downloaded: list[Path]
    packed: list[Path]
    kept: list[str]  # why, for what stays

    def freed_bytes(self) -> int:
        return records.size_of([*hub_cache.freed_by_deleting(self.downloaded), *self.packed])

    def carry_out(self) -> None:
        """The record goes last, so that a removal which is interrupted can be run again."""
        _refuse_if_in_use(self.name)
        try:
            hub_cache.delete(self.downloaded)
            for file in (*self.packed, records.path_of(self.name)):
                file.unlink(missing_ok=True)
        except OSError as error:
            message = f"Cannot delete {error.filename} ({error.strerror}); check its permissions, and run this again."
            raise UnmaskError(message) from error


def plan_removal(model: str) -> Removal:
    known = records.read_all()[0]
    record = names.find(model, known) or (names.find_by_path(model, known) if hub.is_local(model) else None)
    name = record.name if record else names.in_full(model)
    _refuse_if_in_use(name)
    parts = record.parts if record else _unfinished(name)
    if not parts:
        raise UnmaskError(f"{model} is not in the library; see `unmask list`.")
    others = [other for other in known if other is not record]
    if not record and (reader := _reader_of(parts[0], others)):
        raise UnmaskError(f"{name} is in the library only as a part of {reader}; remove that instead.")

    downloaded: list[str] = []
    packed = []
    kept = []
    for part in parts:
        process = user_of(part.name)
        if part.downloaded and (user := f"process {process}" if process else _reader_of(part, others)):
            kept.append(f"the downloaded files of {part.name}, which {user} needs")
        else:
            downloaded += filter(os.path.lexists, part.downloaded)
        if not process and all(theirs.place != part.place for other in others for theirs in other.parts):
            packed += files_at(Path(part.place))
    if record and hub.is_local(record.source) and not hub_cache.holds(Path(record.source)):
        kept.append(f"{record.source}, which is your own")
    return Removal(name, [Path(file) for file in dict.fromkeys(downloaded)], packed, kept)


def _reader_of(part: Part, others: list[Record]) -> str | None:
    files = set(part.downloaded)
    return next(
        (other.name for other in others if any(files.intersection(own.downloaded) for own in other.parts)), None
    )


def _unfinished(source: str) -> list[Part]:
    """What an interrupted pull has left, a path that was only served, or a release from before the library."""
    if hub.is_local(source):
        place = names.absolute(source)
        return [Part(source, place, [], [])] if files_at(Path(place)) else []
    with contextlib.suppress(UnmaskError):
        if files := hub.cached_files(source):
            place = names.absolute(next((file for file in files if file.suffix == ".gguf"), files[-1].parent))
            return [Part(source, place, [str(file) for file in files], [])]
    return []


def _refuse_if_in_use(name: str) -> None:
    if process := user_of(name):
        raise UnmaskError(f"{name} is in use by process {process}; stop that, or have its server unload the model.")
