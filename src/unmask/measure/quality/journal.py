"""Every reply of an unfinished run, written as it comes, so that the same command can resume."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, ValidationError

from unmask.errors import UnmaskError
from unmask.measure.results import FORMAT_VERSION
from unmask.measure.sample import Sample
from unmask.measure.timeline import ABORTED


class JournalEntry(BaseModel):
    version: int = FORMAT_VERSION
    key: str
    concurrency: int
    sample: Sample


def key_of(*everything_that_shapes_the_answer: object) -> str:
    return hashlib.sha256(json.dumps(everything_that_shapes_the_answer, sort_keys=True).encode()).hexdigest()


class Journal:
    """Nothing is written until the first entry is added."""

    def __init__(self, out: Path) -> None:
        self.path = out.with_name(f"{out.name}.unfinished")
        self.answers: dict[str, JournalEntry] = {}  # from earlier runs, by key
        self.failures: dict[str, list[JournalEntry]] = defaultdict(list)
        self.is_foreign = False  # the file holds something, but no entry that we can read
        try:
            lines = self.path.read_bytes().split(b"\n") if self.path.exists() else []
        except OSError as error:
            raise UnmaskError(f"Cannot read {self.path} ({error.strerror}); choose another --out.") from error
        torn = [line for line in lines if line.strip() and not self._take(line)]
        if torn and not self.answers and not self.failures:
            self.is_foreign = not torn[0].startswith(b'{"version": %d,' % FORMAT_VERSION)

    def add(self, entry: JournalEntry) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(b"\n" + json.dumps(entry.model_dump()).encode())  # the break first, to end a torn line
        except OSError as error:
            remedy = "free some space or choose another --out"
            raise UnmaskError(f"Cannot write {self.path} ({error.strerror}); {remedy}.") from error

    def remove(self) -> None:
        """A finished run's answers are in its result file. Kept here, they would pass for a later run's."""
        self.path.unlink(missing_ok=True)

    def _take(self, line: bytes) -> bool:
        try:
            entry = JournalEntry.model_validate_json(line.decode("utf-8-sig", errors="replace"))
        except ValidationError:  # torn by a kill: that answer is asked for again
            return False
        if entry.version != FORMAT_VERSION:
            return False
        if entry.sample.finish_reason in ABORTED:  # an older journal holds these as answers
            entry.sample.failure = f"aborted: the server ended the answer with {entry.sample.finish_reason!r}"
        if entry.sample.failure:
            self.failures[entry.key].append(entry)
        else:
            self.answers[entry.key] = entry
        return True
