"""A stack of layers with its KV cache, on the C++ core. The model and the denoiser are one each."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from unmask import _core, system
from unmask.backends.interface import Row
from unmask.backends.native.packing import Packed, matrix_of
from unmask.families.architecture import Architecture
from unmask.storage import Floats

Sequences = Iterable[tuple[Sequence[int], Sequence[Row]]]  # each one's pages and rows


class Stack:
    def __init__(self, machine: _core.Machine, shape: Architecture, packed: Packed, pages: int, half: bool) -> None:
        size = (pages, shape.layers, shape.kv_heads, _core.head_elements(shape.head_dim))
        element = np.dtype(np.uint16 if half else np.float32)
        self._memory = system.reserve(math.prod(size) * element.itemsize)
        self.cache = np.ndarray(size, element, self._memory)
        layers = [_layer(shape, packed, index) for index in range(shape.layers)]
        sizes = (shape.hidden, shape.heads, shape.kv_heads, shape.head_dim)
        growth = (shape.query_scaling.beta, shape.query_scaling.span) if shape.query_scaling else (0, 1)
        core_shape = _core.Shape(*sizes, shape.eps, shape.rope.frequencies, shape.rope.scale, *growth)
        self._core = _core.Transformer(machine, core_shape, layers, self.cache)

    def forward(
        self, sequences: Sequences, x: Floats, hidden_layers: Sequence[int] = (), marks: Sequence[int] | int = 0
    ) -> Floats:
        """Runs `x` through the layers in place, and returns the output of the layers in `hidden_layers`.

        A row's marks are a sum of `_core.ADAPTED` and `_core.NO_LOGITS`. An unread row of `x` ends as anything.
        """
        states = np.empty((len(x), len(hidden_layers), x.shape[1]), np.float32)
        rows, pages = _flatten(sequences)
        rows[:, -1] = marks
        self._core.forward(rows, pages, x, np.array(hidden_layers, np.int32), states)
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


def _layer(shape: Architecture, packed: Packed, index: int) -> _core.Layer:
    spec = shape.specs[index]
    layer = f"layers.{index}"
    attended = shape.heads * shape.head_dim

    def matrix(name: str, inputs: int) -> _core.Matrix:
        return matrix_of(packed, f"{layer}.{name}", inputs)

    def mlp(prefix: str, width: int) -> tuple[_core.Matrix, _core.Matrix]:
        return matrix(f"{prefix}gate_up", shape.hidden), matrix(f"{prefix}down", width)

    experts = None
    if routed := spec.experts:
        mlps = [mlp(f"experts.{expert}.", routed.mlp) for expert in range(routed.count)]
        routing = (routed.chosen, routed.groups, routed.chosen_groups, routed.scale)
        experts = _core.Experts(matrix("router", shape.hidden), packed[f"{layer}.router.preference"], mlps, *routing)
    return _core.Layer(
        attention_norm=packed[f"{layer}.attention_norm.weight"],
        qkv=matrix("qkv", shape.hidden),
        query_norm=packed.get(f"{layer}.q_norm.weight"),
        key_norm=packed.get(f"{layer}.k_norm.weight"),
        out=matrix("out", attended),
        mlp_norm=packed[f"{layer}.mlp_norm.weight"],
        mlp=mlp("", spec.mlp),
        adapter=(matrix("adapter_in", attended), matrix("adapter_out", shape.adapter.rank)) if shape.adapter else None,
        experts=experts,
        rotary=spec.rotary,
    )


def _flatten(sequences: Sequences) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    fields: list[int] = []
    tables: list[int] = []
    for pages, rows in sequences:
        for row in rows:
            fields += (row.position, row.slot, row.kv_len, row.tree_mask, len(tables), 0)
        tables += pages
    return np.array(fields, np.int64).reshape(-1, 6), np.array(tables, np.int32)
