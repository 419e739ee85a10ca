"""What every PyTorch backend has: a device, a paged cache on it, and a sampler that keeps the logits there."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from unmask.backends.cost import PassCost
from unmask.backends.interface import PAGE, Backend, SampledToken, Segment, SegmentOutput, bytes_per_page
from unmask.backends.torch import PageCount
from unmask.backends.torch.attention import copy_page, places
from unmask.backends.torch.sampling import Reads, pick_from, read_logits
from unmask.backends.torch.transfer import received, sent
from unmask.errors import UnmaskError

if TYPE_CHECKING:  # a pass needs only PyTorch and NumPy
    from unmask.loading.checkpoint import Checkpoint

LOGIT_ROWS = 128  # logits exist for this many rows at a time


class DeviceBackend(Backend):
    _logit_rows = LOGIT_ROWS

    def __init__(self, checkpoint: Checkpoint, device: str, weights: str, threads: int, page_count: PageCount) -> None:
        torch.set_num_threads(threads)
        self.architecture = shape = checkpoint.architecture
        self.device = _usable(device)
        on_cpu = self.device.type == "cpu"
        self.dtype: torch.dtype = getattr(torch, weights)
        self.weights = weights
        self.threads = threads
        self.description = f"torch ({self.device}, {weights})"
        self.cost = PassCost.of(shape, free_rows=8 if on_cpu else 128, attention=1, cache_bytes=1)
        with self.fitting(checkpoint.name):
            self.weight_bytes = self._load(checkpoint)
            on_cuda = self.device.type == "cuda"
            torch.cuda.empty_cache()  # what loading, or an earlier model, left behind is free too
            self.page_count = page_count(torch.cuda.mem_get_info(self.device)[0] if on_cuda else None)
            self._open_caches()
        self.page_bytes = bytes_per_page(shape, self.dtype.itemsize)

    @abstractmethod
    def _load(self, checkpoint: Checkpoint) -> int:
        """Puts the weights on the device, and returns their size in bytes."""

    def _open_caches(self) -> None:
        """Like layers share a tensor, so that a page is copied in few steps."""
        shape = self.architecture
        alike = defaultdict[tuple[bool, int, int], list[int]](list)
        for index, spec in enumerate(shape.specs):
            if spec.stores_kv and not shape.torch_only:
                heads = shape.heads_of(spec)
                alike[bool(spec.window), heads.kv_heads, heads.head_dim].append(index)
        self._caches: list[Tensor] = []
        self._window_caches: list[Tensor] = []
        own: dict[int, Tensor] = {}
        for (windowed, *size), indexes in alike.items():
            cache = self.new_cache(len(indexes), *size, pages=self.cache_sizes.window_pages if windowed else None)
            (self._window_caches if windowed else self._caches).append(cache)
            own.update(zip(indexes, cache, strict=True))
        borrowed = {index: own[spec.kv_from] for index, spec in enumerate(shape.specs) if spec.kv_from is not None}
        self._layer_caches = own | borrowed

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor:
        """Of some rows of the network's output, in float32."""

    def cache_of(self, layer: int) -> Tensor:
        return self._layer_caches[layer]

    def new_cache(self, layers: int, heads: int, head_dim: int, *, pages: int | None = None) -> Tensor:
        """Zeros, since attention that reads whole pages multiplies even the slots that it hides."""
        return self._zeros((layers, 2, (pages or self.page_count) * PAGE, heads, head_dim), self.dtype)

    def _zeros(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":  # where NumPy's take no memory until they are written
            return torch.from_numpy(np.zeros(size, f"i{dtype.itemsize}")).view(dtype)
        return torch.zeros(size, dtype=dtype, device=self.device)

    def keep(
        self, pages: Sequence[int], slots: Sequence[int], start: int, window_pages: Sequence[int] | None = None
    ) -> None:
        for table, caches in ((pages, self._caches), (window_pages or pages, self._window_caches)):
            for cache in caches:
                moves = np.stack([places(table, slots), places(table, range(start, start + len(slots)))])
                sources, targets = sent(moves, self.device)
                cache[:, :, targets] = cache[:, :, sources]

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._caches:
            copy_page(cache, source, target)

    def copy_window_page(self, source: int, target: int) -> None:
        for cache in self._window_caches:
            copy_page(cache, source, target)

    def _read(self, segments: Sequence[Segment], x: Tensor) -> list[list[SampledToken | None]]:
        return [output.samples for output in self._outputs(segments, x, {})]

    def _outputs(self, segments: Sequence[Segment], x: Tensor, states: Mapping[int, Tensor]) -> list[SegmentOutput]:
        """Every read is sampled, on or off the accepted path: asking the host which to skip would cost more."""
        reads = [(segment, read) for segment in segments for read in segment.logits_requests]
        rows = []
        observed = {}
        first = 0
        for index, segment in enumerate(segments):
            rows += [first + read.row for read in segment.logits_requests]
            if own := [states[layer][first : first + len(segment.rows)] for layer in segment.hidden_layers]:
                observed[index] = torch.stack(own, dim=1)
            first += len(segment.rows)
        top = min(max(segment.top for segment in segments), self.architecture.vocabulary)
        pieces = [slice(start, start + self._logit_rows) for start in range(0, len(reads), self._logit_rows)]
        on_host = received([*observed.values(), *(self._sample(x, rows[own], reads[own], top) for own in pieces)])
        hidden = dict(zip(observed, on_host, strict=False))
        results = (result for piece in on_host[len(observed) :] for result in piece.tolist())
        return [SegmentOutput(picks_of(segment, results), hidden.get(index)) for index, segment in enumerate(segments)]

    def _sample(self, x: Tensor, rows: Sequence[int], reads: Reads, top: int) -> Tensor:
        return read_logits(self.logits(x[sent(np.array(rows), self.device)]), reads, top)

    @contextlib.contextmanager
    def fitting(self, name: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise UnmaskError(f"{name} does not fit on {self.device}; choose a smaller model.") from error


def picks_of(segment: Segment, results: Iterator[list[float]]) -> list[SampledToken | None]:
    samples: list[SampledToken | None] = []
    for read, result in zip(segment.logits_requests, results, strict=False):
        earlier = samples[read.after] if read.after >= 0 else None
        wanted = read.after < 0 or (earlier is not None and earlier.token == segment.rows[read.row].token)
        samples.append(pick_from(result, segment, read) if wanted else None)
    return samples


def _usable(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UnmaskError(f"PyTorch cannot use the device {name}; choose cpu, or install a build for it.") from error
    return device
