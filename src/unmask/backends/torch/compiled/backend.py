"""The torch backend with its pass compiled. What fits no bucket runs eagerly, over the same weights and cache."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from unmask.backends.interface import Image, LogitsRequest, Row, Segment
from unmask.backends.torch.backend import TorchBackend
from unmask.backends.torch.compiled.head import Head
from unmask.backends.torch.compiled.stack import Stack
from unmask.backends.torch.products import joined
from unmask.backends.torch.sampling import Reads
from unmask.errors import RequestError

if TYPE_CHECKING:
    from unmask.loading.checkpoint import Checkpoint

# Rows. On a GPU 16 cost about what one does, and above 1,024 the arithmetic outlasts Python's launches.
BUCKETS = {"cuda": (16, 64, 256, 512, 1024), "cpu": (16, 64)}

Watch = Callable[[Sequence[Segment], Mapping[int, Tensor]], None]

_MOST_READS = 256  # logits exist for this many rows at a time
_HOST_ROW = 0.002  # a row's share of drafting and of reading its pick, in sweeps: none is quite free


class CompiledBackend(TorchBackend):
    """Eager until `compile` has been called. Each graph is then made by its first call."""

    stack: Stack | None = None
    head: Head | None = None
    _watch: Watch | None = None

    def compile(self, buckets: Sequence[int] | None = None) -> list[Callable[[], object]]:
        """Returns those first calls. They write to the first page, so they must come before any request."""
        buckets = buckets or BUCKETS[self.device.type]
        self.stack = Stack(self.architecture, self.tensors, self._joined, self._layer_caches, buckets)
        self.head = Head(self.architecture, self.tensors, [size for size in buckets if size <= _MOST_READS])
        self.is_compiled = True
        self._logit_rows = self.head.buckets[-1]
        passes = [partial(self.run, [_trial(size, reads=0)]) for size in reversed(buckets)]
        return [*passes, *self.head.first_calls()]

    @property
    def compiled(self) -> tuple[Stack, Head]:
        assert self.stack
        assert self.head
        return self.stack, self.head

    def stay_eager(self) -> None:
        self.stack = self.head = None
        self.is_compiled = False

    def show_states_to(self, watch: Watch, cache: Tensor) -> None:
        """The hidden states that segments ask for then stay here, and `cache` is rearranged as the model's is."""
        self._watch = watch
        self._caches.append(cache)

    def price_rows(self) -> None:
        """A pass costs what its bucket does, so the rows that fill one are nearly free."""
        buckets = self.compiled[0].buckets
        seconds = list(itertools.accumulate((min(self._seconds(size) for _ in range(3)) for size in buckets), max))
        steps = zip(itertools.pairwise([0, *buckets]), seconds, strict=True)
        timed = [own / seconds[0] + _HOST_ROW * row for (first, stop), own in steps for row in range(first, stop)]
        row = math.sqrt(timed[-1] ** 2 - 1) / len(timed)
        row_slot = self.cost.row_slot * row / self.cost.row
        self.cost = dataclasses.replace(self.cost, row=row, row_slot=row_slot, timed=tuple(timed))

    def place_images(self, tokens: Sequence[int], urls: Sequence[str]) -> tuple[list[int], list[Image]]:
        if self.architecture.takes_images:
            raise RequestError("Compiled, this model takes no images; load it without compiling.", "messages")
        return super().place_images(tokens, urls)

    def _load(self, checkpoint: Checkpoint) -> int:
        size = super()._load(checkpoint)
        self._joined = [joined(self.tensors, f"layers.{index}") for index in range(self.architecture.layers)]
        return size

    def _forward(self, segments: Sequence[Segment]) -> tuple[Tensor, Mapping[int, Tensor]]:
        if self.stack is None or (bucket := self.stack.load(segments)) is None:
            x, states = super()._forward(segments)
        else:
            states = dict(enumerate(self.stack.run(bucket)))
            x = states[len(states) - 1]
        if self._watch and any(segment.hidden_layers for segment in segments):
            self._watch(segments, states)
            return x, dict.fromkeys(states, x[:, :0])
        return x, states

    def _sample(self, x: Tensor, rows: Sequence[int], reads: Reads, top: int) -> Tensor:
        if self.head is None:
            return super()._sample(x, rows, reads, top)
        picks = self.head.sample(x, rows, reads, top)
        if self.architecture.self_conditioning:
            self._expected.append(self.head.expected(len(reads)))
        return picks

    def _seconds(self, rows: int) -> float:
        segment = _trial(rows, reads=rows)
        began = time.perf_counter()
        self.run([segment])
        return time.perf_counter() - began


def _trial(rows: int, reads: int) -> Segment:
    """The rows are all alike. `PassCost` itself adds what further experts would cost."""
    return Segment([0], [Row(0, 0, 0, 1)] * rows, [LogitsRequest(row) for row in range(reads)])
