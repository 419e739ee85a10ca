"""Attention over the paged cache, for all the segments of a pass."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from unmask.backends.interface import PAGE, Segment


def places(pages: Sequence[int], slots: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    """Where a sequence's slots are in the cache."""
    page, offset = np.divmod(np.asarray(slots, np.int64), PAGE)
    return np.asarray(pages, np.int64)[page] * PAGE + offset


class PagedAttention:
    """Segments of about the same size are padded into one call, so that a GPU runs few kernels."""

    def __init__(self, segments: Sequence[Segment], cache: Tensor) -> None:
        self._cache = cache
        alike: dict[tuple[int, int], list[tuple[int, Segment, int]]] = defaultdict(list)
        first = 0
        for segment in segments:
            end = max(row.sees + row.also_sees.bit_length() for row in segment.rows)
            alike[len(segment.rows).bit_length(), end.bit_length()].append((first, segment, end))
            first += len(segment.rows)
        groups = [_padded(members) for members in alike.values()]
        self._groups = [[self._on_device(array) for array in group] for group in groups]
        written = [places(segment.pages, [row.slot for row in segment.rows]) for segment in segments]
        self._written = self._on_device(np.concatenate(written))

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        cached_keys, cached_values = self._cache[layer]
        cached_keys[self._written], cached_values[self._written] = keys, values
        out = torch.empty_like(queries)
        for rows, slots, visible in self._groups:
            q, k, v = (part.transpose(1, 2) for part in (queries[rows], cached_keys[slots], cached_values[slots]))
            attended = functional.scaled_dot_product_attention(q, k, v, attn_mask=visible[:, None], enable_gqa=True)
            out[rows] = attended.transpose(1, 2)
        return out

    def _on_device(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self._cache.device)


def _padded(members: Sequence[tuple[int, Segment, int]]) -> list[NDArray[np.generic]]:
    """Rows, cache places and visibility. Padding repeats the last row and the last slot, so it reads nothing stale."""
    queries = np.arange(max(len(segment.rows) for _, segment, _ in members))
    keys = np.arange(max(end for _, _, end in members))
    rows, slots, visible = [], [], []
    for first, segment, end in members:
        own = np.minimum(queries, len(segment.rows) - 1)
        sees, also_sees = np.array([(row.sees, row.also_sees) for row in segment.rows], np.int64)[own].T[..., None]
        rows.append(first + own)
        slots.append(places(segment.pages, np.minimum(keys, end - 1)))
        visible.append((keys < sees) | (also_sees >> np.clip(keys - sees, 0, 63) & 1).astype(bool))
    return [np.stack(rows), np.stack(slots), np.stack(visible)]
