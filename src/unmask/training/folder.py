"""The folder that holds an unfinished run. It may hold the user's files too, and those are never touched."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from unmask.errors import UnmaskError
from unmask.storage import read_json, replacing
from unmask.training.corpus import SHARDS

FORMAT_VERSION = "3"
_VERSION_WITHOUT_TEXT = "2"

Plan = dict[str, Any]  # all that must be the same for a run to resume


class RunFolder:
    def __init__(self, result: Path) -> None:
        """`result` is the file that the run will save."""
        self.path = result.parent / "unfinished"
        self.text = self.path / "text"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.candidate = self.path / result.name
        self._plan = self.path / "run.json"
        self._lock = self.path / "lock"

    @property
    def begun(self) -> bool:
        return self._plan.exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder against other processes."""
        if not self.begun:
            self._check_names_are_free()
        lock = filelock.FileLock(self._lock, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UnmaskError(f"Another process is training in {self.path}; wait for it, or use --out.") from None
        except OSError as error:
            raise UnmaskError(f"Cannot write in {self.path} ({error.strerror}); give --out another folder.") from error
        try:
            yield
        finally:
            lock.release()

    def read_plan(self) -> Plan:
        """A plan of version 2 does not say which text the run is for."""
        plan = read_json(self._plan)
        if plan.pop("version", None) not in (FORMAT_VERSION, _VERSION_WITHOUT_TEXT):
            raise UnmaskError(f"{self._plan} is not a run that this version of unmask can resume; use another --out.")
        return plan

    def write_plan(self, plan: Plan) -> None:
        with replacing(self._plan) as file:
            file.write(json.dumps({"version": FORMAT_VERSION, **plan}).encode())

    def clear(self) -> None:
        """Deletes what the run wrote, and the folders if nothing else is in them."""
        half_written = [path for name in self._names() for path in self.path.glob(f"{name}.????????.partial")]
        for path in (*half_written, *self._files()):
            with contextlib.suppress(OSError):
                path.unlink()
        for folder in (self.text, self.path):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _check_names_are_free(self) -> None:
        for path in self._files():
            is_bare_lock = path == self._lock and not path.stat().st_size
            if not is_bare_lock:
                raise UnmaskError(f"{path} is not from a run, which would replace it; move it, or use another --out.")

    def _files(self) -> list[Path]:
        return [path for name in self._names() for path in self.path.glob(name)]

    def _names(self) -> list[str]:
        """The plan comes last: while it is there, the others are known to be ours."""
        return [
            f"{self.text.name}/{SHARDS}",
            self.checkpoint.name,
            self.candidate.name,
            self._lock.name,
            self._plan.name,
        ]
