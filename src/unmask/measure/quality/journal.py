"""Every answer of an unfinished run, written as it comes, so that the same command can resume."""

import contextlib
import hashlib
import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from unmask.errors import UnmaskError
from unmask.measure.results import FORMAT_VERSION
from unmask.measure.sample import Sample


class JournalEntry(BaseModel):
    version: int = FORMAT_VERSION
    key: str
    concurrency: int
    sample: Sample


def key_of(*everything_that_shapes_the_answer: object) -> str:
    return hashlib.sha256(json.dumps(everything_that_shapes_the_answer, sort_keys=True).encode()).hexdigest()


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier: dict[str, JournalEntry] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
            lines = path.read_bytes().splitlines()
        except OSError as error:
            raise self._unwritable(error) from error
        for line in lines:
            with contextlib.suppress(ValidationError):  # torn by a kill: that answer is asked for again
                entry = JournalEntry.model_validate_json(line.decode("utf-8-sig", errors="replace"))
                if entry.version == FORMAT_VERSION:
                    self.earlier[entry.key] = entry

    def add(self, entry: JournalEntry) -> None:
        try:
            self._file.write(b"\n" + json.dumps(entry.model_dump()).encode())  # the break first, to end a torn line
        except OSError as error:
            raise self._unwritable(error) from error

    def close(self, finished: bool) -> None:
        """A finished run's answers are in its result file. Kept here, they would pass for a later run's."""
        self._file.close()
        if finished or not self.path.stat().st_size:
            self.path.unlink()

    def _unwritable(self, error: OSError) -> UnmaskError:
        return UnmaskError(f"Cannot write {self.path} ({error.strerror}); free some space or choose another --out.")
