"""From the last layer's rows to their picks, for a few fixed numbers of reads. Logits never leave the device."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unmask.backends.interface import LogitsRequest, Segment
from unmask.backends.torch import conditioning, layers, sampling
from unmask.backends.torch.compiled.graphs import Graphs, compiled
from unmask.backends.torch.products import Weights
from unmask.backends.torch.transfer import fill, sent
from unmask.families.architecture import Architecture


class Head:
    def __init__(self, shape: Architecture, weights: Weights, buckets: Sequence[int]) -> None:
        table = weights["head.weight"]
        device = table.device
        self.buckets = buckets
        self._shape = shape
        self._x = table.new_zeros(buckets[-1], shape.hidden)
        self._keys = keys = torch.zeros(buckets[-1], dtype=torch.int64, device=device)
        idle = [(Segment([], [], []), LogitsRequest(0))] * buckets[-1]
        self._settings = settings = sent(sampling.settings_of(idle, shape.vocabulary), device)
        strides = sampling.strides(shape.vocabulary, device)
        no_least = torch.full((buckets[-1], 1), -math.inf, device=device)
        project = compiled(_project)
        draw = compiled(_draw)
        expect = compiled(_expect)

        def pick(bucket: int, sort: bool) -> tuple[Tensor, Tensor]:
            # Finding the cut is replayed, but not compiled: PyTorch 2.11 fails to write a GPU's kernel for it.
            least = sampling.least_kept(self.latest_logits, settings[:bucket]) if sort else no_least[:bucket]
            return draw(self.latest_logits, settings[:bucket], keys[:bucket], strides, least)

        self._project = Graphs(lambda bucket: project(shape, weights, self._x[:bucket]), device)
        self._pick = Graphs(pick, device)
        self._expect = Graphs(lambda bucket: expect(shape, weights, self.latest_logits, settings[:bucket]), device)

    @property
    def latest_logits(self) -> Tensor:
        """For a whole bucket."""
        return self._project.latest

    def logits(self, x: Tensor, rows: Tensor) -> Tensor:
        """Of those rows of `x`. They hold until the next call."""
        count = len(rows)
        torch.index_select(x, 0, rows, out=self._x[:count])
        return self._project(self._bucket(count))[:count]

    def sample(self, x: Tensor, rows: Sequence[int], reads: sampling.Reads, top: int) -> Tensor:
        """As `sampling.read_logits`. Penalties and masks come in all sizes, so they go between the two graphs."""
        count = len(reads)
        sampling.adjust(self.logits(x, sent(np.array(rows), x.device)), reads)
        fill(self._settings, sampling.settings_of(reads, self._shape.vocabulary))
        fill(self._keys, sampling.keys_of(reads))
        sort = any(sampling.cuts_tail(segment.sampling) for segment, _ in reads)
        columns, logprobs = self._pick(self._bucket(count), sort)
        return sampling.with_top(columns, logprobs, top)[:count].clone()

    def expected(self, count: int) -> Tensor:
        """As `conditioning.expected`, for the last sample's reads. A canvas is tempered, but never cut short."""
        return self._expect(self._bucket(count))[:count].clone()

    def first_calls(self) -> Iterator[Callable[[], object]]:
        for bucket in reversed(self.buckets):
            yield partial(self._project, bucket)
            yield partial(self._pick, bucket, True)
            yield partial(self._pick, bucket, False)
            if self._shape.self_conditioning:
                yield partial(self._expect, bucket)

    def _bucket(self, count: int) -> int:
        return next(size for size in self.buckets if size >= count)


def _project(shape: Architecture, weights: Weights, x: Tensor) -> Tensor:
    return layers.logits(weights, x, shape.eps, shape.logit_cap)


def _draw(logits: Tensor, settings: Tensor, keys: Tensor, strides: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    return sampling.draw(logits, settings, sampling.gumbel_at(keys[:, None] + strides), least)


def _expect(shape: Architecture, weights: Weights, logits: Tensor, settings: Tensor) -> Tensor:
    return conditioning.expected(weights, sampling.tempered_by(logits, settings, None), shape)
