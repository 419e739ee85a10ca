"""Reading and writing files: safetensors a tensor at a time, and nothing ever half-written."""

import contextlib
import errno
import glob
import io
import json
import mmap
import os
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from unmask import system
from unmask.errors import UnmaskError

Floats = NDArray[np.float32]
Tensors = Iterable[tuple[str, NDArray[Any]]]

# NumPy has no bfloat16, so its bits travel as uint16.
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8", "I32": "<i4", "I8": "i1", "U8": "u1"}
_DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}
_ABANDONED_AFTER_S = 3600


def as_floats(stored: NDArray[Any]) -> Floats:
    if stored.dtype == np.uint16:
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)


class TensorFile:
    """A safetensors file. The library validates it; reading is ours, for bfloat16 and for mapping."""

    def __init__(self, path: Path, remedy: str = "download or copy it again") -> None:
        self.path = path
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                self._entries: dict[str, Any] = json.loads(file.read(header_bytes))
        except SafetensorError as error:
            raise UnmaskError(f"{path} is truncated or not a safetensors file; {remedy}.") from error
        except OSError as error:
            reason = "is missing" if not path.exists() else f"cannot be read ({error.strerror or error})"
            raise UnmaskError(f"{path} {reason}; {remedy}.") from error
        self._start = 8 + header_bytes
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name]["shape"])

    def dtype(self, name: str) -> str:
        return str(self._entries[name]["dtype"])

    def view(self, name: str) -> NDArray[Any]:
        """The tensor in place, in a read-only mapping of the file."""
        dtype, offset = self._locate(name)
        return np.ndarray(self.shape(name), dtype, self._mapping, offset)

    def read(self, name: str, start: int = 0, stop: int | None = None, shape: tuple[int, ...] = ()) -> NDArray[Any]:
        """A copy of rows [start, stop). Unlike a view, it leaves nothing resident once it is dropped."""
        return read_rows(self.path, *self._locate(name), shape or self.shape(name), start, stop)

    def table(self, name: str) -> "Table":
        return Table(self.path, *self._locate(name), self.shape(name))

    def _locate(self, name: str) -> tuple[np.dtype[Any], int]:
        return np.dtype(_DTYPES[self.dtype(name)]), self._start + self._entries[name]["data_offsets"][0]

    @cached_property
    def _mapping(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            return system.with_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class Table:
    """A large matrix of which few rows are needed. They are read as they are asked for, so it takes no memory."""

    def __init__(
        self,
        path: Path,
        dtype: np.dtype[Any],
        offset: int,
        shape: tuple[int, ...],
        decode: Callable[[NDArray[Any]], Floats] = as_floats,
    ) -> None:
        self._decode = decode
        self._dtype = dtype
        self._offset = offset
        self._rows, self._width = shape
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def __getitem__(self, rows: Sequence[int]) -> Floats:
        out = np.empty((len(rows), self._width), self._dtype)
        for row, line in zip(rows, out, strict=True):
            if not 0 <= row < self._rows:
                raise IndexError(f"row {row} is outside a table of {self._rows}")
            _read_into(line, self._file, self._offset + row * line.nbytes)
        return self._decode(out)


def read_rows(
    path: Path, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...], start: int, stop: int | None
) -> NDArray[Any]:
    """Rows [start, stop) of the array that lies at `offset`."""
    rows, *rest = shape
    out = np.empty((min(rows, rows if stop is None else stop) - start, *rest), dtype)
    with path.open("rb") as file:
        _read_into(out, file, offset + start * out.strides[0])
    return out


def _read_into(out: NDArray[Any], file: io.FileIO | io.BufferedReader, offset: int) -> None:
    file.seek(offset)
    if file.readinto(out.data) != out.nbytes:
        raise UnmaskError(f"{file.name} was cut short while in use; restore it and start again.")


def write_tensors(path: Path, tensors: Tensors, metadata: Mapping[str, str], header_bytes: int = 1 << 16) -> None:
    """Writes safetensors from a stream, so that only one tensor need be in memory.

    The header comes first but is known last: `header_bytes` are set aside for it and padded with spaces. So
    `metadata` may be filled in as the tensors are drawn.
    """
    header: dict[str, Any] = {}
    with replacing(path) as file:
        file.seek(header_bytes)
        for name, tensor in tensors:
            start = file.tell() - header_bytes
            file.write(np.ascontiguousarray(tensor).reshape(-1).data)
            offsets = [start, start + tensor.nbytes]
            header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps({"__metadata__": dict(metadata), **header}, separators=(",", ":")).encode()
        if len(text) > header_bytes - 8:
            raise ValueError(f"the header of {path} needs {len(text) + 8} bytes")
        file.seek(0)
        file.write((header_bytes - 8).to_bytes(8, "little") + text.ljust(header_bytes - 8))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    target = Path(os.path.realpath(path))
    is_ours = path.is_relative_to(system.home())
    partial = target.parent / f"{target.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if path.exists() and not path.is_file():  # a rename would put a file in the place of a pipe or a device
            raise OSError(errno.EINVAL, "it is not an ordinary file")
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent, "*" if is_ours else glob.escape(target.name), _ABANDONED_AFTER_S)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        elsewhere = "point UNMASK_HOME elsewhere" if is_ours else "choose another place"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"There is no room on the disk for {path}; free some space or {elsewhere}."
        else:
            message = f"Cannot write {path} ({error.strerror}); check the folder or {elsewhere}."
        raise UnmaskError(message) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Waits for other processes that write `path` this way. What a killed one left of it can then go at once."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # writing will say what is wrong
            stack.enter_context(FileLock(path.with_name(f"{path.name}.lock")))
            _remove_abandoned(path.parent, glob.escape(path.name), 0)
        yield


def _remove_abandoned(folder: Path, pattern: str, age_s: float) -> None:
    """Clears what killed writers left behind. A recent file may still have a live one."""
    for partial in folder.glob(f"{pattern}.????????.partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime >= age_s:
                partial.unlink()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UnmaskError(f"Cannot read {path} ({error.strerror}); download or copy it again.") from error
    except (ValueError, RecursionError) as error:
        raise UnmaskError(f"{path} is not valid JSON ({error}); repair it or download it again.") from error
    if not isinstance(content, dict):
        raise UnmaskError(f"{path} does not hold a JSON object; repair it or download it again.")
    return content
