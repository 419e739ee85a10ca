"""A GGUF file's tensors, with the changes that llama.cpp's converter made to them undone."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from unmask.families.architecture import DeltaRule
from unmask.families.layout import Layout
from unmask.loading.gguf.file import GgufFile
from unmask.loading.tensors import Weights, stored_shapes
from unmask.storage import Floats, Table

Order = NDArray[np.intp]  # where the file has each of the original's rows, or columns

_PAIRED_ROPE = ("llama", "mistral3", "smollm3", "llada")  # llama.cpp turns neighbours there, not the halves of a head


class GgufWeights(Weights):
    def __init__(self, file: GgufFile, layout: Layout) -> None:
        self.files = file.parts
        self._tensors = file.tensors
        self._architecture = layout.architecture
        self._wanted = stored_shapes(layout)
        self._paired = file.metadata["general.architecture"] in _PAIRED_ROPE
        self._parts: dict[str, list[tuple[str, int]]] = {}  # of a layer's tensor: each one's name, and its rows
        for name, (stored, shape, _) in layout.locations.items():
            if name.startswith("layers.") and ".experts." not in name:
                self._parts.setdefault(stored, []).append((name.split(".", 2)[2], shape[0]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, stored: str) -> tuple[int, ...]:
        shape = self._tensors[stored].shape
        return (1, *shape) if (1, *shape) == self._wanted.get(stored) else shape  # llama-quantize drops such an axis

    def read(self, stored: str, start: int, stop: int) -> Floats:
        if stored not in self._parts:
            return self._stored_rows(stored, start, stop)
        rule = self._architecture.specs[int(stored.split(".")[1])].recurrence
        wanted = self._order(stored, rule)[start:stop]
        rows = self._stored_rows(stored, wanted.min(), wanted.max() + 1)[wanted - wanted.min()]
        if rule and stored.endswith(".ssm_out.weight"):
            return rows.take(_by_key_head(rule, rule.value_dim), axis=1)
        return np.log(-rows) if stored.endswith(".ssm_a") else rows  # that one holds minus the rate

    def table(self, stored: str) -> Table:
        return self._tensors[stored].table()

    def _stored_rows(self, stored: str, start: int, stop: int) -> Floats:
        tensor = self._tensors[stored]
        return tensor.read()[0, start:stop] if len(self.shape(stored)) == 1 else tensor.read(start, stop)

    def _order(self, stored: str, rule: DeltaRule | None) -> Order:
        orders = []
        first = 0
        for name, rows in self._parts[stored]:
            orders.append(first + self._order_within(name.partition(".")[0], rows, rule))
            first += rows
        return np.concatenate(orders)

    def _order_within(self, module: str, rows: int, rule: DeltaRule | None) -> Order:
        if module in ("q", "k") and self._paired:
            return np.arange(rows).reshape(-1, self._architecture.head_dim // 2, 2).swapaxes(1, 2).ravel()
        if rule and module in ("out_gate", "strength", "decay"):
            return _by_key_head(rule, rows // rule.value_heads)
        if rule and module in ("mixed", "convolution"):
            values = _by_key_head(rule, rule.value_dim)
            return np.concatenate([np.arange(rows - len(values)), rows - len(values) + values])
        return np.arange(rows)


def _by_key_head(rule: DeltaRule, width: int) -> Order:
    """The file has every key head's first value head, then every second one. The original keeps them together."""
    return np.arange(rule.value_heads * width).reshape(-1, rule.key_heads, width).swapaxes(0, 1).ravel()
