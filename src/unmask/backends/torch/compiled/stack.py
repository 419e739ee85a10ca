"""A network's layers for a few fixed numbers of rows. A pass takes the smallest such bucket that holds it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unmask.backends.interface import PAGE, Segment, pages_for
from unmask.backends.torch import conditioning, layers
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
    window_ends: Tensor
    first_pages: Tensor  # where the row's sequence's pages begin, in the list of all
    first_window_pages: Tensor
    adapted: Tensor
    denoising: Tensor


class Surroundings(NamedTuple):
    """What a layer needs of the pass."""

    turn: layers.Turn
    sight: attention.Sight
    traits: layers.Traits
    noisy: Tensor | None


class _Layer(NamedTuple):
    """It goes by the index of the first layer of its kind, so that the compiler sees nothing new in it."""

    index_of_kind: int
    weights: Weights
    cache: attention.Cache
    rope: int  # which of the architecture's
    window: int  # or 0


class Stack:
    def __init__(
        self,
        shape: Architecture,
        tensors: Weights,
        joined: Sequence[Weights],
        caches: Mapping[int, Tensor],
        buckets: Sequence[int],
    ) -> None:
        """`joined` has each layer's weights, and `tensors` those before the first."""
        table = tensors["embed.weight"]
        device = table.device
        self.buckets = buckets
        self.run = Graphs(self._run, device)
        self._shape = shape
        self._inputs = {name: tensors[name] for name in shape.table_shapes() | shape.input_shapes()}
        self._frequencies = [torch.tensor(rope.frequencies, device=device) for rope in shape.ropes]
        self._layers = [_layer_of(shape, index, joined[index], caches[index]) for index in range(shape.layers)]
        self._page_counts = {layer.window: layer.cache.keys.shape[1] // PAGE for layer in self._layers}
        self._width = pages_for(shape.context) + _PAST_CONTEXT  # of a sequence's list of pages
        self._width = min(self._width, self._page_counts.get(0, self._width))
        self._rows = torch.zeros(buckets[-1], len(Rows._fields), dtype=torch.int64, device=device)
        self._pages = torch.zeros((2 * _MOST_SEQUENCES + 1) * self._width, dtype=torch.int64, device=device)
        self._carried = table.new_zeros(buckets[-1], shape.hidden if shape.self_conditioning else 0)
        self._enter = compiled(_enter)
        self._run_layer = compiled(_run_layer)

    def load(self, segments: Sequence[Segment]) -> int | None:
        """Sends a pass to the device, and returns the bucket to `run`. None if it is larger than all of them."""
        count = sum(len(segment.rows) for segment in segments)
        bucket = next((size for size in self.buckets if size >= count), None)
        if bucket is None:
            return None
        rows = []
        pages: list[int] = []
        for segment in segments:
            in_window = len(pages) + len(segment.pages) * bool(segment.window_pages)
            shared = (len(pages), in_window, segment.adapted, segment.denoising)
            rows += [(*row, end, *shared) for row, end in zip(segment.rows, segment.window_ends(), strict=True)]
            pages += [*segment.pages, *(segment.window_pages or ())]
        if max(len(segment.pages) for segment in segments) > self._width or len(pages) + self._width > len(self._pages):
            return None
        # Padding repeats the last row: it writes what that one writes, and wakes no further experts.
        fill(self._rows, np.array(rows, np.int64)[np.minimum(np.arange(bucket), count - 1)])
        fill(self._pages, np.array(pages, np.int64))
        if self._shape.self_conditioning:
            conditioning.gather_carries(segments, self._carried[:count])
            self._carried[count:bucket] = self._carried[count - 1]
        return bucket

    def rows(self, bucket: int) -> Tensor:
        """The buffer that `run` reads, with `Rows` for columns. The device may write the next pass there itself."""
        return self._rows[:bucket]

    def _run(self, bucket: int) -> list[Tensor]:
        """Each layer's output."""
        buffers = (self.rows(bucket), self._pages, self._carried[:bucket])
        entry = self._enter(self._shape, self._inputs, self._frequencies, *buffers, self._width, self._page_counts)
        x = entry.x
        states = []
        for layer, embedding in zip(self._layers, entry.layer_embeddings, strict=True):
            traits = entry.traits._replace(layer_embedding=embedding)
            own = Surroundings(entry.turns[layer.rope], entry.sights[layer.window], traits, entry.noisy)
            x = self._run_layer(self._shape, layer.index_of_kind, layer.weights, layer.cache, x, own)
            states.append(x)
        return states


def _layer_of(shape: Architecture, index: int, weights: Weights, cache: Tensor) -> _Layer:
    spec = shape.specs[index]
    first = shape.specs.index(spec)
    renamed = {name.replace(f"layers.{index}", f"layers.{first}"): tensor for name, tensor in weights.items()}
    rope = shape.ropes.index(shape.heads_of(spec).rope)
    return _Layer(first, renamed, attention.Cache.of(cache), rope, spec.window or 0)


class _Entry(NamedTuple):
    x: Tensor
    turns: list[layers.Turn]  # for each rope
    sights: dict[int, attention.Sight]  # for each window
    traits: layers.Traits
    layer_embeddings: Sequence[Tensor | None]
    noisy: Tensor | None


def _enter(
    shape: Architecture,
    weights: Weights,
    frequencies: Sequence[Tensor],
    columns: Tensor,
    pages: Tensor,
    carried: Tensor,
    width: int,
    page_counts: Mapping[int, int],
) -> _Entry:
    """All that is worked out once for every layer."""
    rows = Rows(*columns.T)
    sights = {}
    for window, page_count in page_counts.items():
        first = rows.first_window_pages if window else rows.first_pages
        tables = pages[first[:, None] + torch.arange(width, device=pages.device)]
        earliest = rows.window_ends - window if window else None
        sights[window] = attention.sight_of(tables, rows.slots, rows.kv_lens, rows.tree_masks, earliest, page_count)
    turns = [
        layers.turn_by(own, rope.scale, rows.positions) for own, rope in zip(frequencies, shape.ropes, strict=True)
    ]

    x = layers.embed(weights, rows.tokens, shape)
    embeddings: Sequence[Tensor | None] = [None] * shape.layers
    if shape.layer_embedding:
        embeddings = layers.layer_embeddings(weights, rows.tokens, x, shape).unbind(1)
    noisy = None
    if shape.self_conditioning:
        noisy = rows.denoising[:, None] != 0
        x = conditioning.conditioned(weights, x, carried, noisy, shape)
    return _Entry(x, turns, sights, layers.row_traits(shape, rows.positions, rows.adapted), embeddings, noisy)


def _run_layer(
    shape: Architecture, index: int, weights: Weights, cache: attention.Cache, x: Tensor, around: Surroundings
) -> Tensor:
    def attend(_: int, queries: Tensor, keys: Tensor | None, values: Tensor | None) -> Tensor:
        if keys is not None and values is not None:
            attention.write(cache, around.sight.written, keys, values)
        return attention.attend(cache, around.sight, queries, shape.score_scale)

    if around.noisy is not None:
        weights = {**weights, **conditioning.output_scale(weights, index, around.noisy)}
    return layers.run_layer(weights, index, x, shape, around.turn, attend, around.traits)
