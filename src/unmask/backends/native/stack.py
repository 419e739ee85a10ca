"""A stack of layers with its caches, on the C++ core. The model and the denoiser are one each."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from unmask import _core, system
from unmask.backends.interface import CacheSizes, Row, Segment
from unmask.backends.native.layers import core_layer, core_shape
from unmask.backends.native.packing import Packed
from unmask.families.architecture import Architecture, DeltaRule, LayerSpec
from unmask.storage import Floats

Sequences = Iterable[tuple[Sequence[int], Sequence[Row]]]  # each one's pages and rows
_Batch = tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int32]]

_ROW_FIELDS = ("position", "slot", "kv_len", "tree_mask", "table", "marks", "window_end")
_MARKS = _ROW_FIELDS.index("marks")


class Blocks:
    """Numbered pages or states. Each holds a share of several layers side by side, so memory is taken as it is used."""

    def __init__(self, count: int, shapes: dict[int, tuple[int, ...]], element: DTypeLike) -> None:
        """`shapes` are of each layer's share."""
        width = sum(map(math.prod, shapes.values()))
        self.block_bytes = width * np.dtype(element).itemsize
        self._memory = system.reserve(max(count * self.block_bytes, 1))
        self.array = np.ndarray((count, width), element, self._memory)
        self.shares: dict[int, NDArray[Any]] = {}
        start = 0
        for layer, shape in shapes.items():
            self.shares[layer] = self.array[:, start : start + math.prod(shape)].reshape(count, *shape)
            start += math.prod(shape)

    def copy(self, source: int, target: int) -> None:
        self.array[target] = self.array[source]

    def empty(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            system.discard(self._memory, block * self.block_bytes, self.block_bytes)


class Stack:
    def __init__(
        self,
        machine: _core.Machine,
        shape: Architecture,
        packed: Packed,
        pages: int | CacheSizes,
        half: bool,
        lender: "Stack | None" = None,
    ) -> None:
        """With only a number of `pages`, layers that have a window get as many, and one text's state is kept.

        With a `lender`, it is that stack's layers whose keys and values `kv_from` names.
        """
        sizes = pages if isinstance(pages, CacheSizes) else CacheSizes(pages, pages, states=1)
        element = np.uint16 if half else np.float32
        specs = list(enumerate(shape.specs))
        kv = {index: _page_shape(shape, spec) for index, spec in specs if spec.stores_kv}
        self.pages = Blocks(sizes.pages, {i: kv[i] for i in kv if not shape.specs[i].window}, element)
        self.window_pages = Blocks(sizes.window_pages, {i: kv[i] for i in kv if shape.specs[i].window}, element)
        states = {index: _state_shape(spec.recurrence) for index, spec in specs if spec.recurrence}
        self.states = Blocks(sizes.states, states, np.float32)

        self._shares = shares = self.pages.shares | self.window_pages.shares | self.states.shares
        lent = lender._shares if lender else shares
        caches = [shares[index] if spec.kv_from is None else lent[spec.kv_from] for index, spec in specs]
        layers = [core_layer(shape, packed, index, cache) for index, cache in enumerate(caches)]
        self._shape = shape
        self._core = _core.Transformer(machine, core_shape(shape), layers)

    def forward(
        self, sequences: Sequences, x: Floats, hidden_layers: Sequence[int] = (), marks: Sequence[int] | int = 0
    ) -> Floats:
        """`run`, for layers that need nothing but pages."""
        return self.run(_segments(sequences), x, hidden_layers, marks)[0]

    def run(
        self,
        segments: Sequence[Segment],
        x: Floats,
        hidden_layers: Sequence[int] = (),
        marks: Sequence[int] | int = 0,
        layer_embeddings: Floats | None = None,
    ) -> tuple[Floats, Floats | None]:
        """Runs `x` through the layers in place. An unread row of it ends as anything.

        A row's marks are a sum of `_core.ADAPTED`, `_core.NO_LOGITS` and `_core.DENOISING`. Returns the output of the
        layers in `hidden_layers`, and what recurrent layers would need to replay each row that has a tree mask.
        """
        hidden_states = np.empty((len(x), len(hidden_layers), x.shape[1]), np.float32)
        batch = _batch(segments)
        batch[0][:, _MARKS] = marks
        states = record = None
        if self.states.shares:
            states = np.array([segment.states for segment in segments], np.int32)
            self.states.array[[segment.states[0] for segment in segments if segment.rows[0].slot == 0]] = 0
            nodes = sum(len(segment.rows) - segment.causal_count for segment in segments)
            record = np.empty((nodes, self._core.record_width), np.float32)
        self._core.forward(batch, x, np.array(hidden_layers, np.int32), hidden_states, layer_embeddings, states, record)
        return hidden_states, record

    def attend(self, sequences: Sequences, layer: int, projected: Floats) -> Floats:
        """Only one layer's attention, for rows of queries, keys and values, which it overwrites."""
        heads = self._shape.heads_of(self._shape.specs[layer])
        attended = np.empty((len(projected), self._shape.heads * heads.head_dim), np.float32)
        self._core.attend(_batch(_segments(sequences)), layer, projected, attended)
        return attended

    def inject(self, sequences: Sequences, keys_and_values: Floats) -> None:
        self._core.inject(_batch(_segments(sequences)), keys_and_values)

    def move(
        self, pages: Sequence[int], slots: Sequence[int], start: int, window_pages: Sequence[int] | None = None
    ) -> None:
        tables = (np.array(table, np.int32) for table in (pages, window_pages or pages))
        self._core.move(next(tables), next(tables), np.array(slots, np.int32), start)

    def replay(self, record: Floats, source: int, target: int) -> None:
        self._core.replay(record, source, target)

    def copy_page(self, source: int, target: int) -> None:
        """Of a stack whose layers all go by the same page numbers."""
        self.pages.copy(source, target)
        self.window_pages.copy(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        """Of a stack whose layers all go by the same page numbers."""
        self.pages.empty(pages)
        self.window_pages.empty(pages)


def _page_shape(shape: Architecture, spec: LayerSpec) -> tuple[int, ...]:
    heads = shape.heads_of(spec)
    return heads.kv_heads, _core.head_elements(heads.head_dim)


def _state_shape(rule: DeltaRule) -> tuple[int, ...]:
    padding = -rule.value_dim % _core.TILE
    return (rule.state_elements + rule.value_heads * rule.key_dim * padding,)


def _segments(sequences: Sequences) -> list[Segment]:
    return [Segment(pages, list(rows), []) for pages, rows in sequences]


def _batch(segments: Sequence[Segment]) -> _Batch:
    fields: list[int] = []
    pages: list[int] = []
    window_pages: list[int] = []
    for segment in segments:
        for row, window_end in zip(segment.rows, segment.window_ends(), strict=True):
            fields += (row.position, row.slot, row.kv_len, row.tree_mask, len(pages), 0, window_end)
        pages += segment.pages
        window_pages += segment.window_pages or segment.pages
    rows = np.array(fields, np.int64).reshape(-1, len(_ROW_FIELDS))
    return rows, np.array(pages, np.int32), np.array(window_pages, np.int32)
