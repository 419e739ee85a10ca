"""From the last layer's rows to their picks, for a few fixed numbers of reads. Logits never leave the device."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unmask.backends.interface import LogitsRequest, Segment
from unmask.backends.torch import layers, sampling
from unmask.backends.torch.compiled.graphs import Graphs, compiled
from unmask.backends.torch.products import Weights
from unmask.backends.torch.transfer import fill, sent
from unmask.families.architecture import Architecture


class Head:
    def __init__(self, shape: Architecture, weights: Weights, buckets: Sequence[int]) -> None:
        table = weights["head.weight"]
        device = table.device
        self.buckets = buckets
        self._vocabulary = shape.vocabulary
        self._x = table.new_zeros(buckets[-1], shape.hidden)
        self._keys = torch.zeros(buckets[-1], dtype=torch.int64, device=device)
        idle = [(Segment([], [], []), LogitsRequest(0))] * buckets[-1]
        self._settings = sent(sampling.settings_of(idle, shape.vocabulary), device)
        self._strides = sampling.strides(shape.vocabulary, device)

        project = compiled(_project)
        draw = compiled(_draw)
        self._project = Graphs(lambda bucket: project(shape, weights, self._x[:bucket]), device)
        self._draw = Graphs(
            lambda bucket, sort: draw(
                self._project.latest, self._settings[:bucket], self._keys[:bucket], self._strides, sort
            ),
            device,
        )

    def logits(self, x: Tensor, rows: Tensor) -> Tensor:
        """Of those rows of `x`. They hold until the next call."""
        torch.index_select(x, 0, rows, out=self._x[: len(rows)])
        return self._project(self._bucket(len(rows)))[: len(rows)]

    def sample(self, x: Tensor, rows: Sequence[int], reads: sampling.Reads, top: int) -> Tensor:
        """As `sampling.read_logits`. Penalties and masks come in all sizes, so they go between the two graphs."""
        count = len(reads)
        sampling.adjust(self.logits(x, sent(np.array(rows), x.device)), reads)
        fill(self._settings, sampling.settings_of(reads, self._vocabulary))
        fill(self._keys, sampling.keys_of(reads))
        sort = any(sampling.cuts_tail(segment.sampling) for segment, _ in reads)
        columns, logprobs = self._draw(self._bucket(count), sort)
        return sampling.with_top(columns[:count].clone(), logprobs[:count], top)

    def first_calls(self) -> Iterator[partial[object]]:
        for bucket in reversed(self.buckets):
            yield partial(self._project, bucket)
            yield partial(self._draw, bucket, True)
            yield partial(self._draw, bucket, False)

    def _bucket(self, count: int) -> int:
        return next(size for size in self.buckets if size >= count)


def _project(shape: Architecture, weights: Weights, x: Tensor) -> Tensor:
    return layers.logits(weights, x, shape.eps)


def _draw(logits: Tensor, settings: Tensor, keys: Tensor, strides: Tensor, sort: bool) -> tuple[Tensor, Tensor]:
    return sampling.draw(logits, settings, sampling.gumbel_at(keys[:, None] + strides), sort)
