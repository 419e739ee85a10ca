"""A stack of layers with its KV cache, on the C++ core. The model and the denoiser are one each."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from unmask import _core, system
from unmask.backends.interface import Row
from unmask.backends.native.packing import Packed, matrix_of
from unmask.checkpoint import Architecture
from unmask.storage import Floats

Sequences = Iterable[tuple[Sequence[int], Sequence[Row]]]  # each one's pages and rows


class Stack:
    def __init__(self, machine: _core.Machine, shape: Architecture, packed: Packed, pages: int, half: bool) -> None:
        size = (pages, shape.layers, shape.kv_heads, _core.head_elements(shape.head_dim))
        element = np.dtype(np.uint16 if half else np.float32)
        self._memory = system.reserve(math.prod(size) * element.itemsize)
        self.cache = np.ndarray(size, element, self._memory)
        layers = [
            (
                packed[f"{layer}.attention_norm.weight"],
                matrix_of(packed, f"{layer}.qkv", shape.hidden),
                packed.get(f"{layer}.q_norm.weight"),
                packed.get(f"{layer}.k_norm.weight"),
                matrix_of(packed, f"{layer}.out", shape.heads * shape.head_dim),
                packed[f"{layer}.mlp_norm.weight"],
                matrix_of(packed, f"{layer}.gate_up", shape.hidden),
                matrix_of(packed, f"{layer}.down", shape.mlp),
            )
            for layer in (f"layers.{index}" for index in range(shape.layers))
        ]
        sizes = (shape.hidden, shape.heads, shape.kv_heads, shape.head_dim, shape.mlp)
        self._core = _core.Transformer(
            machine, _core.Shape(*sizes, shape.eps, shape.rope.frequencies, shape.rope.scale), layers, self.cache
        )

    def forward(self, sequences: Sequences, x: Floats, taps: Sequence[int] = ()) -> Floats:
        """Runs `x` through the layers in place, and returns the output of the layers in `taps`."""
        states = np.empty((len(x), len(taps), x.shape[1]), np.float32)
        self._core.forward(*_flatten(sequences), x, np.array(taps, np.int32), states)
        return states

    def inject(self, sequences: Sequences, keys_and_values: Floats) -> None:
        self._core.inject(*_flatten(sequences), keys_and_values)

    def move(self, pages: Sequence[int], slots: Sequence[int], start: int) -> None:
        self._core.move(np.array(pages, np.int32), np.array(slots, np.int32), start)

    def copy_page(self, source: int, target: int) -> None:
        self.cache[target] = self.cache[source]

    def empty_pages(self, pages: Sequence[int]) -> None:
        for page in pages:
            system.discard(self._memory, page * self.cache.strides[0], self.cache.strides[0])


def _flatten(sequences: Sequences) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    fields: list[int] = []
    tables: list[int] = []
    for pages, rows in sequences:
        for row in rows:
            fields += (row.position, row.slot, row.sees, row.also_sees, len(tables))
        tables += pages
    return np.array(fields, np.int64).reshape(-1, 5), np.array(tables, np.int32)
