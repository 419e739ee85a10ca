"""Runs passes with PyTorch. The host waits for the device once, at the end of each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unmask import system
from unmask.backends.cost import PassCost
from unmask.backends.interface import PAGE, Backend, Pick, Readout, Segment
from unmask.backends.torch import layers
from unmask.backends.torch.attention import PagedAttention, places
from unmask.backends.torch.sampling import pick_from, read_logits
from unmask.checkpoint import Checkpoint
from unmask.errors import UnmaskError

_LOGIT_ROWS = 128  # logits exist for this many rows at a time


class TorchBackend(Backend):
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str | None,
        weights: str | None,
        threads: int,
        page_count: Callable[[int, int], int],
    ) -> None:
        """`page_count` turns the memory that is free for the cache, and an element's size, into pages."""
        torch.set_num_threads(threads)
        self.architecture = shape = checkpoint.architecture
        self.device = _usable(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        on_cpu = self.device.type == "cpu"
        weights = weights or ("float32" if on_cpu else "bfloat16")
        dtype: torch.dtype = getattr(torch, weights)
        self.description = f"torch ({self.device}, {weights})"
        self.cost = PassCost.of(shape, free_rows=8 if on_cpu else 128, attention=1, cache_bytes=1)

        names = [name for name in shape.shapes() if not (checkpoint.tied and name == "head.weight")]
        try:
            self._weights = {name: torch.from_numpy(checkpoint.read(name)).to(self.device, dtype) for name in names}
        except torch.OutOfMemoryError as error:
            raise UnmaskError(f"{checkpoint.name} does not fit on {self.device}; choose a smaller model.") from error
        self.weight_bytes = sum(tensor.nbytes for tensor in self._weights.values())
        self._weights.setdefault("head.weight", self._weights["embed.weight"])

        free = (
            torch.cuda.mem_get_info(self.device)[0] // 2 if self.device.type == "cuda" else system.memory_bytes() // 4
        )
        self.page_count = page_count(free, dtype.itemsize)
        self.page_bytes = PAGE * shape.cached_per_token * dtype.itemsize
        size = (shape.layers, 2, self.page_count * PAGE, shape.kv_heads, shape.head_dim)
        self._cache = torch.empty(size, dtype=dtype, device=self.device)

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        shape, rows = self.architecture, [row for segment in segments for row in segment.rows]
        tokens, positions = torch.tensor([(row.token, row.position) for row in rows], device=self.device).T
        turn, attend = layers.turn_at(shape.rope, positions), PagedAttention(segments, self._cache)
        taps = {layer for segment in segments for layer in segment.taps}

        x, states = self._weights["embed.weight"][tokens], {}
        for layer in range(shape.layers):
            x = layers.run_layer(self._weights, layer, x, shape, turn, attend)
            if layer in taps:
                states[layer] = x
        results = iter(self._read(segments, x))

        readouts, first = [], 0
        for segment in segments:
            picks: list[Pick | None] = []
            for read, result in zip(segment.reads, results, strict=False):
                earlier = picks[read.after] if read.after >= 0 else None
                wanted = read.after < 0 or (earlier is not None and earlier.token == segment.rows[read.row].token)
                picks.append(pick_from(result, segment, read) if wanted else None)
            own = [states[layer][first : first + len(segment.rows)] for layer in segment.taps]
            readouts.append(Readout(picks, torch.stack(own, dim=1).float().cpu().numpy() if own else None))
            first += len(segment.rows)
        return readouts

    def keep(self, pages: Sequence[int], slots: Sequence[int], start: int) -> None:
        sources, targets = places(pages, slots), places(pages, range(start, start + len(slots)))
        self._cache[:, :, targets] = self._cache[:, :, sources]

    def _copy_page(self, source: int, target: int) -> None:
        by_page = self._cache.unflatten(2, (-1, PAGE))
        by_page[:, :, target] = by_page[:, :, source]

    def _read(self, segments: Sequence[Segment], x: Tensor) -> list[list[float]]:
        """Every read is sampled, on or off the accepted path: asking the host which to skip would cost more."""
        reads = [(segment, read) for segment in segments for read in segment.reads]
        rows, first = [], 0
        for segment in segments:
            rows += [first + read.row for read in segment.reads]
            first += len(segment.rows)
        top = min(max(segment.top for segment in segments), self.architecture.vocabulary)

        results = []
        for start in range(0, len(reads), _LOGIT_ROWS):
            normed = layers.norm(self._weights, "norm", x[rows[start : start + _LOGIT_ROWS]], self.architecture.eps)
            logits = layers.linear(self._weights, "head", normed).float()
            results.append(read_logits(logits, reads[start : start + _LOGIT_ROWS], top))
        return torch.cat(results).tolist() if results else []


def _usable(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UnmaskError(f"PyTorch cannot use the device {name}; choose cpu, or install a build for it.") from error
    return device
