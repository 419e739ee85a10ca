"""Downloads a model's weights into the hub's cache: announced, checked against the disk, and resumable."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import httpx

from unmask import system
from unmask.errors import UnmaskError
from unmask.progress import gigabytes, say, showing_bytes
from unmask.storage import sole_writer

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_LARGE_BYTES = 1 << 30  # past this, the small model is worth a mention
_ATTEMPTS = 5  # in a row that bring nothing


class Needs(NamedTuple):
    """What a model takes beside its download, in bytes."""

    memory: int
    packed: int
    on_gpu: bool = False


def download(name: str, snapshot: Path, file_names: Sequence[str], needs: Needs | None) -> None:
    """Adds files to a snapshot of the repository `name`."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    urls = [hf_hub_url(name, file_name, revision=snapshot.name) for file_name in file_names]
    files = [get_hf_file_metadata(url) for url in urls]
    blobs = [snapshot.parent.parent / "blobs" / Path(str(file.etag)).name for file in files]
    total = sum(file.size or 0 for file in files)
    done = sum(path.stat().st_size for blob in blobs for path in (blob, _partial(blob)) if path.exists())
    _check_disk(name, snapshot, total - done, needs.packed if needs else 0)
    _announce(name, total, needs)
    with showing_bytes(f"Downloading {name}", total, done) as advance:
        for file_name, url, file, blob in zip(file_names, urls, files, blobs, strict=True):
            with sole_writer(_partial(blob)):
                if not blob.exists():
                    _fetch(url, file, blob, advance)
                hf_hub_download(name, file_name, revision=snapshot.name)  # finds the blob, and links to it


def _announce(name: str, total: int, needs: Needs | None) -> None:
    say(f"Downloading {name} ({gigabytes(total)}), once.")
    if needs and total > _LARGE_BYTES:
        say(
            f"It needs {gigabytes(total + needs.packed)} of disk and {gigabytes(needs.memory)} of memory.",
            f"For a much smaller and weaker model, run the same command with: --model {SMALL_MODEL}",
        )


def _check_disk(name: str, snapshot: Path, downloaded: int, packed: int) -> None:
    home = next(folder for folder in (system.home(), *system.home().absolute().parents) if folder.exists())
    if home.stat().st_dev == snapshot.stat().st_dev:
        wanted = [(snapshot.parents[2], downloaded + packed, "HF_HOME and UNMASK_HOME")]
    else:
        wanted = [(snapshot.parents[2], downloaded, "HF_HOME"), (home, packed, "UNMASK_HOME")]
    for folder, size, variable in wanted:
        if (free := shutil.disk_usage(folder).free) < size:
            raise UnmaskError(
                f"{name} needs {gigabytes(size)} of disk, and {folder} has {gigabytes(free)} free; "
                f"free some, point {variable} elsewhere, or choose a smaller model such as {SMALL_MODEL}."
            )


def partial_files(repository_cache: Path) -> list[Path]:
    """What interrupted downloads have left to carry on from."""
    return sorted(repository_cache.glob(str(_partial(Path("blobs/*")))))


def lock_of(blob: Path) -> Path:
    return blob.with_name(f"{_partial(blob).name}.lock")


def _partial(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.unmask-incomplete")


def _fetch(url: str, file: "HfFileMetadata", blob: Path, advance: Callable[[int], None]) -> None:
    """The hub's own client starts a file afresh in each process, and one file can be 5 GB."""
    partial = _partial(blob)
    partial.touch()
    failures = 0
    while (before := partial.stat().st_size) < (file.size or 0):
        try:
            _append(url, partial, advance)
        except httpx.TransportError:
            if failures == _ATTEMPTS:
                raise
        failures = 0 if partial.stat().st_size > before else failures + 1
        if failures > _ATTEMPTS:
            break
    if not _is_whole(partial, file):
        partial.unlink()
        raise UnmaskError(f"{url} arrived damaged; start again to download it afresh.")
    partial.replace(blob)


def _append(url: str, partial: Path, advance: Callable[[int], None]) -> None:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    start = partial.stat().st_size
    headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        httpx.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response,
        partial.open("ab") as out,
    ):
        if response.raise_for_status().status_code != httpx.codes.PARTIAL_CONTENT:  # it sends the whole file
            out.truncate(0)
            advance(-start)
        for piece in response.iter_bytes():
            advance(out.write(piece))
        out.flush()
        os.fsync(out.fileno())


def _is_whole(partial: Path, file: "HfFileMetadata") -> bool:
    """A large file's tag is its SHA-256."""
    if partial.stat().st_size != file.size:
        return False
    if len(str(file.etag)) != 64:
        return True
    with partial.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest() == file.etag
