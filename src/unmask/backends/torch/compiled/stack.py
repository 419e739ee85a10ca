"""A network's layers for a few fixed numbers of rows. A pass takes the smallest such bucket that holds it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unmask.backends.interface import PAGE, Segment, pages_for
from unmask.backends.torch import layers
from unmask.backends.torch.compiled import attention
from unmask.backends.torch.compiled.graphs import Graphs, compiled
from unmask.backends.torch.products import Weights
from unmask.backends.torch.transfer import fill
from unmask.families.architecture import Architecture

_MOST_SEQUENCES = 64  # with a whole context each. More fit if they are shorter
_PAST_CONTEXT = 4  # pages, for a draft


class Rows(NamedTuple):
    """The columns of a pass. The first five are `Row`'s."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    kv_lens: Tensor
    tree_masks: Tensor
    first_pages: Tensor  # where the row's sequence's pages begin, in the list of all
    adapted: Tensor


class Entry(NamedTuple):
    """What all the layers of a pass share."""

    turn: layers.Turn
    traits: layers.Traits
    sight: attention.Sight


class Pass(NamedTuple):
    entry: Entry
    states: list[Tensor]  # each layer's output


class Stack:
    def __init__(
        self, shape: Architecture, tensors: Weights, joined: Sequence[Weights], cache: Tensor, buckets: Sequence[int]
    ) -> None:
        """`joined` has each layer's weights, and `cache` its keys and values."""
        device = cache.device
        self.buckets = buckets
        self.run = Graphs(self._run, device)
        self._shape = shape
        self._table = tensors["embed.weight"]
        self._frequencies = torch.tensor(shape.rope.frequencies, device=device)
        self._page_count = cache.shape[2] // PAGE
        self._width = min(self._page_count, pages_for(shape.context) + _PAST_CONTEXT)
        self._rows = torch.zeros(buckets[-1], len(Rows._fields), dtype=torch.int64, device=device)
        self._pages = torch.zeros((_MOST_SEQUENCES + 1) * self._width, dtype=torch.int64, device=device)
        self._layers = [
            (*self._like_first(joined[index], index), attention.Cache.of(cache[index])) for index in range(shape.layers)
        ]
        self._enter = compiled(_enter)
        self._layer = compiled(_layer)

    def load(self, segments: Sequence[Segment]) -> int | None:
        """Sends a pass to the device, and returns the bucket to `run`. None if it is larger than all of them."""
        count = sum(len(segment.rows) for segment in segments)
        bucket = next((size for size in self.buckets if size >= count), None)
        lengths = [len(segment.pages) for segment in segments]
        if bucket is None or max(lengths) > self._width or sum(lengths) > _MOST_SEQUENCES * self._width:
            return None
        rows = []
        pages: list[int] = []
        for segment in segments:
            rows += [(*row, len(pages), segment.adapted) for row in segment.rows]
            pages += segment.pages
        # Padding repeats the last row: it writes what that one writes, and wakes no further experts.
        fill(self._rows, np.array(rows, np.int64)[np.minimum(np.arange(bucket), count - 1)])
        fill(self._pages, np.array(pages, np.int64))
        return bucket

    def rows(self, bucket: int) -> Tensor:
        """The buffer that `run` reads, with `Rows` for columns. The device may write the next pass there itself."""
        return self._rows[:bucket]

    def _run(self, bucket: int) -> Pass:
        sizes = (self._width, self._page_count)
        x, entry = self._enter(self._shape, self._table, self._frequencies, self.rows(bucket), self._pages, *sizes)
        states = []
        for first, weights, cache in self._layers:
            states.append(x := self._layer(self._shape, first, weights, cache, x, entry))
        return Pass(entry, states)

    def _like_first(self, weights: Weights, index: int) -> tuple[int, Weights]:
        """The first layer of its kind, and its own weights under that one's names. The compiler then sees no news."""
        first = self._shape.specs.index(self._shape.specs[index])
        return first, {name.replace(f"layers.{index}", f"layers.{first}"): own for name, own in weights.items()}


def _enter(
    shape: Architecture, table: Tensor, frequencies: Tensor, columns: Tensor, pages: Tensor, width: int, page_count: int
) -> tuple[Tensor, Entry]:
    rows = Rows(*columns.T)
    tables = pages[rows.first_pages[:, None] + torch.arange(width, device=pages.device)]
    sight = attention.sight_of(tables, rows.slots, rows.kv_lens, rows.tree_masks, page_count)
    angles = rows.positions.float()[:, None, None] * frequencies
    turn = (angles.cos() * shape.rope.scale, angles.sin() * shape.rope.scale)
    return table[rows.tokens], Entry(turn, layers.row_traits(shape, rows.positions, rows.adapted), sight)


def _layer(
    shape: Architecture, index: int, weights: Weights, cache: attention.Cache, x: Tensor, entry: Entry
) -> Tensor:
    def attend(_: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attention.write(cache, entry.sight.written, keys, values)
        return attention.attend(cache, entry.sight, queries)

    return layers.run_layer(weights, index, x, shape, entry.turn, attend, entry.traits)
