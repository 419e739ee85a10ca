"""A GGUF file's metadata and tensors, whether it is whole or split.

The gguf library knows the types and dequantises them. The header is read here: the library's reader makes arrays for
each token, which takes it 12 seconds and 600 MB on Llama 3's vocabulary.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from unmask.errors import UnmaskError
from unmask.storage import Floats, Table, read_rows

_PART = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 128 << 20  # eight times Gemma's
_MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_ITEMS = 1 << 22  # in an array
_REMEDY = "download or copy it again"


@dataclass(frozen=True)
class Strings:
    """An array of strings. A vocabulary is needed once, so it is kept as it is stored, at a fifth of the memory."""

    count: int
    stored: bytes

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.stored, end)[0]
            yield self.stored[start:end].decode(errors="replace")

    def __repr__(self) -> str:
        return f"{self.count} strings"


@dataclass(frozen=True)
class GgufTensor:
    """Rows are counted across all axes but the last."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType

    @property
    def stored_shape(self) -> tuple[int, int]:
        """Rows, and the bytes of each."""
        return math.prod(self.shape[:-1]), gguf.quant_shape_to_byte_shape(self.shape, self.kind)[-1]

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        return self._dequantise(read_rows(self.path, np.dtype(np.uint8), self.offset, self.stored_shape, start, stop))

    def table(self) -> Table:
        return Table(self.path, np.dtype(np.uint8), self.offset, self.stored_shape, self._dequantise)

    def _dequantise(self, rows: NDArray[np.uint8]) -> Floats:
        return gguf.dequantize(rows, self.kind) if len(rows) else np.empty((0, self.shape[-1]), np.float32)


class GgufPart:
    """One file on the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise UnmaskError(f"{path} is not a GGUF file; name a whole one, a model's folder or a hub name.")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    self._read_header(_Cursor(content))
                    size = len(content)
            end = max((tensor.offset + math.prod(tensor.stored_shape) for tensor in self.tensors.values()), default=0)
        except OSError as error:
            raise UnmaskError(f"Cannot read {path} ({error.strerror}); {_REMEDY}.") from error
        except (struct.error, ValueError, KeyError, OverflowError) as error:
            raise UnmaskError(f"The header of {path} is cut short or damaged; {_REMEDY}.") from error
        if size < end:
            raise UnmaskError(f"{path} is cut short, at {size:,} bytes of {end:,}; {_REMEDY}.")

    def _read_header(self, cursor: "_Cursor") -> None:
        _, version = cursor.take("4sI")
        if version not in (2, 3):
            problem = f"has GGUF version {version}, not 2 or 3" if version & 0xFFFF else "is for big-endian machines"
            raise UnmaskError(f"{self.path} {problem}; choose another conversion of the model.")
        tensor_count = cursor.count(_MAX_ENTRIES)
        key_count = cursor.count(_MAX_ENTRIES)
        self.metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
        entries = {cursor.string(): cursor.tensor() for _ in range(tensor_count)}
        alignment = self.metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or len(entries) < tensor_count:
            raise ValueError("it contradicts itself")
        start = cursor.at + -cursor.at % alignment
        self.tensors = {
            name: GgufTensor(self.path, start + offset, shape, self._kind(name, number))
            for name, (shape, number, offset) in entries.items()
        }

    def _kind(self, tensor: str, number: int) -> gguf.GGMLQuantizationType:
        kind = next((kind for kind in gguf.GGMLQuantizationType if kind == number), None)
        if kind is None or kind not in readable_kinds():
            raise UnmaskError(
                f"{self.path} holds {tensor:.80} as {f'type {number}' if kind is None else kind.name}, "
                "which the gguf library cannot dequantise; choose another quantisation, such as Q4_K_M or Q8_0."
            )
        return kind


class GgufFile:
    """A model in GGUF. Any part of a split one stands for the whole."""

    def __init__(self, path: Path) -> None:
        split = _PART.fullmatch(path.name)
        self.name = split["stem"] if split else re.sub(r"(?i)\.gguf$", "", path.name)
        self.parts = [GgufPart(part) for part in (_parts(path, split) if split else [path])]
        self.path = self.parts[0].path
        self.metadata = self.parts[0].metadata
        self.tensors = {name: tensor for part in self.parts for name, tensor in part.tensors.items()}
        for number, part in enumerate(self.parts):
            if (part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1) != (number, len(self.parts)):
                raise UnmaskError(
                    f"The name of {part.path} does not say which part of a split model it is; "
                    "keep all the parts in one folder, under their own names, such as NAME-00001-of-00003.gguf."
                )


def readable_kinds() -> set[gguf.GGMLQuantizationType]:
    return {gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16, *gguf.quants._type_traits}


def _parts(path: Path, split: re.Match[str]) -> Iterator[Path]:
    for number in range(1, max(int(split["count"]), 1) + 1):
        part = path.with_name(f"{split['stem']}-{number:05}-of-{split['count']}{split['suffix']}")
        if not part.exists():
            raise UnmaskError(f"{part} is missing; put all the parts of the model in one folder.")
        yield part


class _Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self._content = content
        self._end = min(len(content), _MAX_HEADER_BYTES)
        self.at = 0

    def take(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{form}", self._bytes(struct.calcsize(f"<{form}")))

    def count(self, most: int, form: str = "Q") -> int:
        if (count := self.take(form)[0]) > most:
            raise ValueError(f"{count} entries")
        return count

    def string(self) -> str:
        return self._bytes(*self.take("Q")).decode(errors="replace")

    def value(self) -> Any:
        [kind] = self.take("I")
        if kind == gguf.GGUFValueType.STRING:
            return self.string()
        if kind != gguf.GGUFValueType.ARRAY:
            number = self._numbers(kind, 1)[0]
            return float(str(number)) if isinstance(number, np.floating) else number.item()  # 0.6, not 0.60000002
        [kind] = self.take("I")
        count = self.count(_MAX_ITEMS)
        return self._strings(count) if kind == gguf.GGUFValueType.STRING else self._numbers(kind, count).tolist()

    def tensor(self) -> tuple[tuple[int, ...], int, int]:
        """Its shape, the number of its type, and its offset."""
        axes = self.take(f"{self.count(4, 'I')}Q")
        kind, offset = self.take("IQ")
        return axes[::-1] or (1,), kind, offset

    def _numbers(self, kind: int, count: int) -> NDArray[Any]:
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[gguf.GGUFValueType(kind)])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> Strings:
        end = self.at
        for _ in range(count):
            end += _LENGTH.size + _LENGTH.unpack_from(self._content, end)[0]
        return Strings(count, self._bytes(end - self.at))

    def _bytes(self, count: int) -> bytes:
        if self.at + count > self._end:
            raise ValueError("it ends early")
        self.at += count
        return self._content[self.at - count : self.at]
