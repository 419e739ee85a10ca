"""Single files of the hub's cache. Its own client deletes only whole revisions, other programs' files included."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from unmask.loading.download import lock_of


def root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def holds(file: Path) -> bool:
    return file.absolute().is_relative_to(root())


def commit_of(file: Path) -> str:
    """Of a file in a snapshot."""
    return file.absolute().relative_to(root()).parts[2]


def freed_by_deleting(files: Sequence[Path]) -> list[Path]:
    """The files that hold these files' bytes, and nothing else's."""
    return [file for file in (*files, *_unshared_blobs(files)) if not file.is_symlink()]


def delete(files: Sequence[Path]) -> None:
    blobs = list(_unshared_blobs(files))
    for file in (*blobs, *map(lock_of, blobs), *files):  # the links last: a second run finds the blobs by them
        file.unlink(missing_ok=True)
    for repository in _repositories(files):
        contents = (path for folder in ("snapshots", "blobs") for path in (repository / folder).rglob("*"))
        if all(path.is_dir() or path.suffix == ".lock" for path in contents):  # only the cache's bookkeeping is left
            shutil.rmtree(repository)


def _unshared_blobs(files: Sequence[Path]) -> Iterator[Path]:
    """A snapshot's files are links to blobs, and revisions share the blobs of what did not change."""
    leaving = set(files)
    for repository in _repositories(files):
        links = {link: link.readlink().name for link in (repository / "snapshots").rglob("*") if link.is_symlink()}
        needed = {blob for link, blob in links.items() if link not in leaving}
        yield from (repository / "blobs" / blob for blob in sorted(set(links.values()) - needed))


def _repositories(files: Sequence[Path]) -> set[Path]:
    """A file may have been noted under another HF_HOME, so each is placed by its own path."""
    found = set()
    for file in files:
        with contextlib.suppress(StopIteration):
            inner = next(folder for folder in file.parents if folder.parent.name.startswith("models--"))
            found.add(inner.parent)
    return found
