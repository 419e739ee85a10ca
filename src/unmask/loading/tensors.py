"""A checkpoint's tensors under the names that the backends use, checked before anything is loaded."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from unmask.errors import UnmaskError
from unmask.families.architecture import Shapes
from unmask.families.layout import Layout
from unmask.storage import Floats, Table, TensorFile, as_floats

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
_REMEDY = "check that the config and the weights belong together"


def missing_tensor(owner: str, stored: str) -> UnmaskError:
    return UnmaskError(f"The weights of {owner} lack the tensor {stored}; {_REMEDY}.")


def unexpected_tensor(owner: str, stored: str) -> UnmaskError:
    return UnmaskError(f"The weights of {owner} hold an unexpected tensor, {stored:.200}; {_REMEDY}.")


def misshapen_tensor(stored: str, found: Iterable[int], wanted: Iterable[int]) -> UnmaskError:
    return UnmaskError(f"The tensor {stored} has the shape {tuple(found)}, not {tuple(wanted)}; {_REMEDY}.")


def as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape


def stored_shapes(layout: Layout) -> Shapes:
    # Of the parts of a fused tensor, the last one shows how many rows the whole has.
    return {stored: (first + rows, *rest) for stored, (rows, *rest), first in layout.locations.values()}


class WeightFile(Protocol):
    @property
    def path(self) -> Path: ...


class Weights(ABC):
    """Gives a tensor by the name that a layout has for it, whatever the file."""

    files: Sequence[WeightFile]

    @abstractmethod
    def __iter__(self) -> Iterator[str]: ...

    @abstractmethod
    def shape(self, stored: str) -> tuple[int, ...]: ...

    @abstractmethod
    def read(self, stored: str, start: int, stop: int) -> Floats:
        """Stacked matrices count as one, row after row."""

    @abstractmethod
    def table(self, stored: str) -> Table: ...

    def unreadable_type(self, stored: str) -> str | None:
        return None


class Safetensors(Weights):
    def __init__(self, paths: Iterable[Path]) -> None:
        self.files = files = [TensorFile(path) for path in paths]
        self._file_of = {stored: file for file in files for stored in file}

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def shape(self, stored: str) -> tuple[int, ...]:
        return self._file_of[stored].shape(stored)

    def read(self, stored: str, start: int, stop: int) -> Floats:
        return as_floats(self._file_of[stored].read(stored, start, stop, as_matrix(self.shape(stored))))

    def table(self, stored: str) -> Table:
        return self._file_of[stored].table(stored)

    def unreadable_type(self, stored: str) -> str | None:
        dtype = self._file_of[stored].dtype(stored)
        return None if dtype in _FLOAT_TYPES or stored.endswith("position_ids") else dtype


class StoredTensors:
    def __init__(self, name: str, layout: Layout, weights: Weights | Iterable[Path]) -> None:
        """Paths are those of safetensors files."""
        self.name = name
        self.weights = weights if isinstance(weights, Weights) else Safetensors(weights)
        self._layout = layout = layout.fitted_to(set(self.weights)) if layout.fitted_to else layout
        self.architecture = layout.architecture
        self.names = list(layout.locations)
        self.files = self.weights.files
        self._check()

    @property
    def place(self) -> Path:
        """What these tensors share with no others: their folder, or the file itself if that is all of a model."""
        last = self.files[-1]
        folder = last.path.parent.resolve()
        return folder if isinstance(last, TensorFile) else folder / self.files[0].path.name

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        stored, (rows, *rest), first = self._layout.locations[name]
        stop = rows if stop is None else min(stop, rows)
        stacked = math.prod(rest[:-1])
        tensor = self.weights.read(stored, (first + start) * stacked, (first + stop) * stacked).reshape(-1, *rest)
        return tensor + np.float32(offset) if (offset := self._layout.offsets.get(name)) else tensor

    def table(self, name: str) -> Table:
        return self.weights.table(self._layout.locations[name].stored)

    def _check(self) -> None:
        held = set(self.weights)
        for stored in sorted(held - self._layout.unused):
            if dtype := self.weights.unreadable_type(stored):
                raise UnmaskError(f"The tensor {stored} holds {dtype}; use an unquantised checkpoint.")
        if not self._layout.locations:
            return  # transformers runs it, and only its class knows the tensors
        shapes = stored_shapes(self._layout)
        for stored, shape in shapes.items():
            if stored not in held:
                raise missing_tensor(self.name, stored)
            if shape not in (found := self.weights.shape(stored), as_matrix(found)):
                raise misshapen_tensor(stored, found, shape)
        if extra := held - shapes.keys() - self._layout.unused:
            raise unexpected_tensor(self.name, min(extra))
