"""The user's file."""

import itertools
import os
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.storage import replacing


class PageFile:
    """Replaces only what it wrote itself, or was told to. If someone else writes there, it moves to a free name."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        if os.path.lexists(path) and not overwrite:
            raise UnmaskError(f"{path} exists; choose another --out, or pass --overwrite.")
        if path.exists() and not path.is_file():
            raise UnmaskError(f"{path} is not an ordinary file; give --out a name such as page.html.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UnmaskError(f"Cannot write in {folder}; choose another --out.")
        self.path = path
        self.is_written = False
        self._stamp = _stamp(path)

    def write(self, page: str) -> None:
        if _stamp(self.path) not in (None, self._stamp):
            names = (self.path.with_stem(f"{self.path.stem}-{number}") for number in itertools.count(2))
            self.path = next(name for name in names if not os.path.lexists(name))
        with replacing(self.path) as file:
            file.write(page.encode(errors="replace"))
        self.is_written = True
        self._stamp = _stamp(self.path)


def _stamp(path: Path) -> tuple[int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_mtime_ns, status.st_size
