"""Attention over the paged cache, for all the segments of a pass."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from unmask.backends.interface import PAGE, Segment
from unmask.families.architecture import Architecture


def places(pages: Sequence[int], slots: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    """Where a sequence's slots are in the cache."""
    page, offset = np.divmod(np.asarray(slots, np.int64), PAGE)
    return np.asarray(pages, np.int64)[page] * PAGE + offset


def copy_page(cache: Tensor, source: int, target: int) -> None:
    by_page = cache.unflatten(2, (-1, PAGE))
    by_page[:, :, target] = by_page[:, :, source]


class _Member(NamedTuple):
    first_row: int
    pages: Sequence[int]
    limits: NDArray[np.int64]  # for each row: the earliest slot that it sees, `kv_len` and `tree_mask`
    slots: range  # all that its rows see


class PagedAttention:
    """Segments of about the same size are padded into one call, so that a GPU runs few kernels."""

    def __init__(
        self,
        segments: Sequence[Segment],
        cache: Tensor | Sequence[Tensor] | Mapping[int, Tensor],
        device: torch.device,
        earliest: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """`cache[layer]` is [keys or values, place, head, element]. `earliest` hides each row's older positions."""
        self._cache = cache
        alike: dict[tuple[int, int], list[_Member]] = defaultdict(list)
        first = 0
        for index, segment in enumerate(segments):
            limits = np.array([(0, row.kv_len, row.tree_mask) for row in segment.rows], np.int64)
            if earliest:
                limits[:] = [
                    _from(first, *own) for first, (_, *own) in zip(earliest[index], limits.tolist(), strict=True)
                ]
            slots = range(limits[:, 0].min(), max(row.kv_len + row.tree_mask.bit_length() for row in segment.rows))
            alike[len(limits).bit_length(), len(slots).bit_length()].append(
                _Member(first, segment.pages, limits, slots)
            )
            first += len(limits)
        self._groups = [[torch.from_numpy(part).to(device) for part in _padded(group)] for group in alike.values()]
        written = [places(segment.pages, [row.slot for row in segment.rows]) for segment in segments]
        self._written = torch.from_numpy(np.concatenate(written)).to(device)

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor | None, values: Tensor | None, scale: float | None = None
    ) -> Tensor:
        cached_keys, cached_values = self._cache[layer]
        if keys is not None and values is not None:
            cached_keys[self._written] = keys
            cached_values[self._written] = values
        out = torch.empty_like(queries)
        for rows, slots, visible in self._groups:
            q, k, v = (part.transpose(1, 2) for part in (queries[rows], cached_keys[slots], cached_values[slots]))
            attended = functional.scaled_dot_product_attention(q, k, v, visible[:, None], scale=scale, enable_gqa=True)
            out[rows] = attended.transpose(1, 2)
        return out


class LayeredAttention:
    """Gives each of an architecture's layers its own window and pages."""

    def __init__(
        self, shape: Architecture, segments: Sequence[Segment], caches: Mapping[int, Tensor], device: torch.device
    ) -> None:
        self._shape = shape
        self._by_window: dict[int | None, PagedAttention] = {None: PagedAttention(segments, caches, device)}
        for window in {spec.window for spec in shape.specs if spec.window}:
            earliest = [[end - window for end in segment.window_ends()] for segment in segments]
            self._by_window[window] = PagedAttention(in_window_pages(segments), caches, device, earliest)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor | None, values: Tensor | None) -> Tensor:
        return self._by_window[self._shape.specs[layer].window](layer, queries, keys, values, self._shape.score_scale)


def in_window_pages(segments: Sequence[Segment]) -> list[Segment]:
    return [replace(segment, pages=segment.window_pages or segment.pages) for segment in segments]


def _from(position: int, kv_len: int, tree_mask: int) -> tuple[int, int, int]:
    """The limits of a row that sees nothing before a position. A tree's rows lie in later slots than theirs."""
    for _ in range(kv_len, position):
        tree_mask &= tree_mask - 1
    return min(max(position, 0), kv_len), kv_len, tree_mask


def _padded(members: Sequence[_Member]) -> list[NDArray[np.generic]]:
    """Rows, cache places and visibility. Padding repeats the last row and the last slot, so it reads nothing stale."""
    queries = np.arange(max(len(member.limits) for member in members))
    offsets = np.arange(max(len(member.slots) for member in members))
    rows = []
    slots = []
    visible = []
    for member in members:
        own = np.minimum(queries, len(member.limits) - 1)
        keys = member.slots.start + offsets
        earliest, kv_len, tree_mask = member.limits[own].T[..., None]
        rows.append(member.first_row + own)
        slots.append(places(member.pages, np.minimum(keys, member.slots[-1])))
        named = (tree_mask >> np.clip(keys - kv_len, 0, 63) & 1).astype(bool)
        visible.append(((keys < kv_len) | named) & (keys >= earliest))
    return [np.stack(rows), np.stack(slots), np.stack(visible)]
