"""A checkpoint's tensors under the names that the backends use, checked before anything is loaded."""

from collections.abc import Iterable
from pathlib import Path

from unmask.errors import UnmaskError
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


class StoredTensors:
    def __init__(self, name: str, layout: Layout, paths: Iterable[Path]) -> None:
        self.name = name
        self.architecture = layout.architecture
        self.files = [TensorFile(path) for path in paths]
        self.names = list(layout.locations)
        self._layout = layout
        self._file_of = {stored: file for file in self.files for stored in file}
        self._check()

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        stored, (rows, *_), first = self._layout.locations[name]
        stop = rows if stop is None else min(stop, rows)
        return as_floats(self._file_of[stored].read(stored, first + start, first + stop))

    def table(self, name: str) -> Table:
        stored = self._layout.locations[name].stored
        return self._file_of[stored].table(stored)

    def _check(self) -> None:
        # Of the parts of a fused tensor, the last one shows how many rows the whole has.
        shapes = {stored: (first + rows, *rest) for stored, (rows, *rest), first in self._layout.locations.values()}
        for stored, file in self._file_of.items():
            if file.dtype(stored) not in _FLOAT_TYPES and not stored.endswith("position_ids"):
                raise UnmaskError(f"The tensor {stored} holds {file.dtype(stored)}; use an unquantised checkpoint.")
        if self.architecture.transformers_class:
            return  # only that class knows its tensors
        for stored, shape in shapes.items():
            if stored not in self._file_of:
                raise missing_tensor(self.name, stored)
            if (found := self._file_of[stored].shape(stored)) != shape:
                raise misshapen_tensor(stored, found, shape)
        if extra := self._file_of.keys() - shapes.keys() - self._layout.unused:
            raise unexpected_tensor(self.name, min(extra))
