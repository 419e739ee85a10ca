"""Tells `unmask rm` which models other processes are using. A mark is a file lock, so it ends with its process."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

from filelock import FileLock, Timeout

from unmask.library import records


class InUse:
    def __init__(self, name: str) -> None:
        self._path = _folder() / f"{_key(name)}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        self._lock = FileLock(self._path, thread_local=False)
        self._process = os.getpid()
        with contextlib.suppress(OSError):  # nobody can remove a model from a library that cannot be written
            user_of(name)  # clears the marks of processes that were killed
            self._lock.acquire()

    def close(self) -> None:
        if os.getpid() == self._process:
            self._lock.release()
            with contextlib.suppress(OSError):
                self._path.unlink()


def user_of(name: str) -> int | None:
    """The id of a process that has the model in use."""
    for mark in _folder().glob(f"{_key(name)}.*"):
        try:
            with FileLock(mark, blocking=False):
                pass
        except Timeout:
            return int(mark.name.split(".")[1])
        mark.unlink(missing_ok=True)
    return None


def _folder() -> Path:
    return records.folder() / "in-use"


def _key(name: str) -> str:
    return hashlib.sha256(name.lower().encode()).hexdigest()[:16]
