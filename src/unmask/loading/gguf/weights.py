"""A GGUF file's tensors, under their names in the original checkpoint and with the converter's changes undone."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import gguf
import numpy as np
from numpy.typing import NDArray

from unmask.families.config import Config
from unmask.families.layout import Layout
from unmask.loading.gguf.configs import ROPE_FACTORS
from unmask.loading.gguf.file import GgufFile, GgufTensor
from unmask.loading.tensors import Weights, misshapen_tensor, stored_shapes
from unmask.storage import Floats, Table

Order = NDArray[np.intp]

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_PAIRED_ROPE = ("llama", "smollm3", "llada")  # llama.cpp turns neighbours there, rather than the halves of a head
# Tensors that a file may hold as one, by that one's name.
_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
_LAYER_TENSOR = re.compile(r"(?P<layer>blk\.\d+)\.(?P<module>\w+)(?P<kind>\.\w+)?")


@dataclass(frozen=True)
class _Original:
    """One of the original's tensors, as rows of one of the file's."""

    name: str
    tensor: GgufTensor
    shape: tuple[int, ...]
    first_row: int = 0
    order: Order | None = None  # where each of its rows is among those
    restore: Callable[[Floats], Floats] | None = None

    def read(self, start: int, stop: int) -> Floats:
        if self.order is None:
            rows = self._stored_rows(start, stop)
        else:
            wanted = self.order[start:stop]
            rows = self._stored_rows(wanted.min(), wanted.max() + 1)[wanted - wanted.min()]
        return self.restore(rows) if self.restore else rows

    def _stored_rows(self, start: int, stop: int) -> Floats:
        if len(self.shape) == 1:
            return self.tensor.read().ravel()[self.first_row + start : self.first_row + stop]
        return self.tensor.read(self.first_row + start, self.first_row + stop)


class GgufWeights(Weights):
    def __init__(self, file: GgufFile, config: Config, layout: Layout) -> None:
        self.files = file.parts
        self._tensors = file.tensors
        self._config = config
        self._architecture = file.metadata["general.architecture"]
        names = gguf.get_tensor_name_map(_ARCHITECTURES[self._architecture], layout.architecture.layers)
        shapes = stored_shapes(layout)
        self._names = {stored: names.get_name(stored, (".weight", ".bias")) or stored for stored in shapes}
        self._shapes = {self._names[stored]: shape for stored, shape in shapes.items()}
        found = {stored: self._find(name) for stored, name in self._names.items()}
        self._originals = {stored: original for stored, original in found.items() if original}

    def __iter__(self) -> Iterator[str]:
        yield from self._originals
        yield from self._tensors.keys() - {ROPE_FACTORS, *(original.name for original in self._originals.values())}

    def spelling(self, stored: str) -> str:
        return self._names.get(stored, stored)

    def shape(self, stored: str) -> tuple[int, ...]:
        return self._originals[stored].shape

    def read(self, stored: str, start: int, stop: int) -> Floats:
        return self._originals[stored].read(start, stop)

    def table(self, stored: str) -> Table:
        return self._originals[stored].tensor.table()

    def _find(self, name: str) -> _Original | None:
        original = self._whole(name) if name in self._tensors else _within_fused(name, self._tensors, self._shapes)
        if original and self._architecture in _PAIRED_ROPE and re.search(r"\.attn_[qk]\.", name):
            pairs = np.arange(original.shape[0]).reshape(-1, self._config.size("head_dim") // 2, 2)
            return replace(original, order=pairs.swapaxes(1, 2).ravel())
        return original

    def _whole(self, name: str) -> _Original:
        tensor = self._tensors[name]
        if tensor.shape != self._shapes[name]:
            raise misshapen_tensor(name, tensor.shape, self._shapes[name])
        return _Original(name, tensor, tensor.shape)


def _within_fused(
    name: str, tensors: Mapping[str, GgufTensor], shapes: Mapping[str, tuple[int, ...]]
) -> _Original | None:
    if not (found := _LAYER_TENSOR.fullmatch(name)):
        return None
    for fused, modules in _FUSED.items():
        whole, *parts = (f"{found['layer']}.{module}{found['kind']}" for module in (fused, *modules))
        if name in parts and whole in tensors and all(part in shapes for part in parts):
            rows = [shapes[part][0] for part in parts]
            if tensors[whole].shape != (wanted := (sum(rows), *shapes[name][1:])):
                raise misshapen_tensor(whole, tensors[whole].shape, wanted)
            return _Original(whole, tensors[whole], shapes[name], sum(rows[: parts.index(name)]))
    return None
