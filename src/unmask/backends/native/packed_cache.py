"""Packed weights on disk: made once, then only mapped.

They lie in shards of a few layers, each with a checksum. A run that is interrupted carries on after its last whole
shard, and a damaged shard is made again alone.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from unmask import system
from unmask.backends.native.packing import Packed
from unmask.errors import UnmaskError
from unmask.loading.tensors import StoredTensors
from unmask.progress import showing_bytes
from unmask.storage import TensorFile, Tensors, sole_writer, write_tensors

FORMAT_VERSION = "3"  # a file of any other version is packed again
SHARD_BYTES = 256 << 20

# Packs some parts of a model, given what has been packed before them.
Pack = Callable[[range, Packed], Tensors]


def cached(source: StoredTensors, identity: list[object], weights: str, sizes: Sequence[int], pack: Pack) -> Packed:
    """What was packed from `source`, whose parts take about `sizes` bytes. A change of `identity` makes it stale."""
    shards = _shards(sizes)
    paths = _paths(source, weights, len(shards))
    stamp = _stamp(source, [*identity, [parts.stop for parts in shards]])
    with ThreadPoolExecutor(system.default_threads()) as pool:
        found = list(pool.map(_mapped, paths, itertools.repeat(stamp)))
    if all(found):
        return {name: tensor for shard in found for name, tensor in shard.items()}

    packed: dict[str, NDArray[Any]] = {}
    done = sum(sizes[part] for parts, shard in zip(shards, found, strict=True) if shard for part in parts)
    with showing_bytes(f"Packing {source.name} (once)", sum(sizes), done) as advance:
        for parts, path, shard in zip(shards, paths, found, strict=True):
            if shard:
                packed |= shard
                continue
            with sole_writer(path):
                if not _mapped(path, stamp):  # by whoever was waited for
                    _write(path, stamp, pack(parts, packed), advance, len(source.architecture.shapes()))
                shard = _mapped(path, stamp)
            if not shard:
                raise UnmaskError(f"{path} changed while it was being packed; start again.")
            packed |= shard
    system.release_freed_memory()
    return packed


def files_at(place: Path) -> list[Path]:
    """All that has been packed from the weights at `place`, of any type, with locks and what a killed run left."""
    return sorted((system.home() / "packed").glob(f"{_prefix(place)}-*"))


def _prefix(place: Path) -> str:
    return hashlib.sha256(bytes(place)).hexdigest()[:16]


def _shards(sizes: Sequence[int]) -> list[range]:
    cuts = [0]
    for end in range(1, len(sizes)):
        if sum(sizes[cuts[-1] : end]) >= SHARD_BYTES:
            cuts.append(end)
    return [range(start, stop) for start, stop in itertools.pairwise([*cuts, len(sizes)])]


def _paths(source: StoredTensors, weights: str, count: int) -> list[Path]:
    place = _prefix(source.place)
    numbers = ["", *(f"-{number}" for number in range(1, count))]
    return [system.home() / "packed" / f"{place}-{weights}{number}.safetensors" for number in numbers]


def _stamp(source: StoredTensors, identity: list[object]) -> str:
    files = [(file.path.name, file.path.stat().st_size, file.path.stat().st_mtime_ns) for file in source.files]
    return hashlib.sha256(json.dumps([files, *identity]).encode()).hexdigest()


def _metadata(stamp: str, checksum: xxhash.xxh3_64) -> dict[str, str]:
    return {"format": "unmask-packed", "version": FORMAT_VERSION, "source": stamp, "checksum": checksum.hexdigest()}


def _add(checksum: xxhash.xxh3_64, name: str, tensor: NDArray[Any]) -> None:
    checksum.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
    checksum.update(tensor.ravel().data)


def _mapped(path: Path, stamp: str) -> Packed:
    """Empty if the shard is missing, stale or damaged. Checking also faults the pages in, as a first pass would."""
    try:
        file = TensorFile(path)
        if file.metadata.get("source") != stamp:
            return {}
        tensors = {name: file.view(name) for name in file}
    except (UnmaskError, KeyError):
        return {}
    checksum = xxhash.xxh3_64()
    for name, tensor in tensors.items():
        _add(checksum, name, tensor)
    return tensors if file.metadata == _metadata(stamp, checksum) else {}


def _write(path: Path, stamp: str, tensors: Tensors, advance: Callable[[int], None], max_tensors: int) -> None:
    metadata: dict[str, str] = {}

    def checked() -> Iterator[tuple[str, NDArray[Any]]]:
        checksum = xxhash.xxh3_64()
        for name, tensor in tensors:
            _add(checksum, name, tensor)
            advance(tensor.nbytes)
            yield name, tensor
        metadata.update(_metadata(stamp, checksum))

    write_tensors(path, checked(), metadata, header_bytes=4096 * (max_tensors // 8 + 2))
