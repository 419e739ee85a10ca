"""A denoiser of DFlash's kind on the model's own device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unmask.backends.guesses import Ranking
from unmask.backends.interface import Segment, block_rows, causal_rows
from unmask.backends.slots import SlotReader
from unmask.backends.torch import layers
from unmask.backends.torch.attention import LayeredAttention, copy_page, places
from unmask.backends.torch.backend import TorchBackend
from unmask.backends.torch.drafting import likeliest
from unmask.backends.torch.products import gated, linear
from unmask.backends.torch.transfer import received, sent
from unmask.loading.dflash import DFlash
from unmask.storage import Floats


class TorchDFlash(SlotReader):
    def __init__(self, dflash: DFlash, model: TorchBackend) -> None:
        super().__init__(dflash)
        shape = self._shape
        borrowed = {name: model.tensors[name] for name in ("embed.weight", "head.weight")}
        with model.fitting(dflash.name):
            self._weights = model.on_device(dflash, (n for n in dflash.names if n not in self._tables)) | borrowed
            self._cache = model.new_cache(shape.layers, shape.kv_heads, shape.head_dim)

    @torch.no_grad()
    def observe(self, pages: Sequence[int], start: int, states: Floats, following: Sequence[int]) -> Floats:
        slots = range(start, start + len(states))
        where = places(pages, slots)
        context = self.context(torch.from_numpy(states).to(self._cache), self._turn(slots))
        for (keys, values), own in zip(self._cache, context, strict=True):
            keys[where], values[where] = own
        return np.empty(0, np.float32)  # all that it knows is in its cache

    @torch.no_grad()
    def denoise(
        self, pages: Sequence[int], start: int, hidden_state: Floats, noisy: Sequence[int], match: int
    ) -> Floats:
        """A slot for each token after the last settled one."""
        device = self._cache.device
        tokens = self._block_of(noisy[0])
        causal = self._dflash.causal
        segments = {own: Segment(pages, (causal_rows if own else block_rows)(tokens, start), []) for own in causal}
        caches = dict(enumerate(self._cache))
        by_kind = {own: LayeredAttention(self._shape, [segment], caches, device) for own, segment in segments.items()}

        def attend(layer: int, *heads: Tensor) -> Tensor:
            return by_kind[causal[layer]](layer, *heads)

        x = layers.embed(self._weights, sent(np.array(tokens), device), self._shape)
        return received([self.slots(x, self._turn(range(start, start + self.block)), attend)])[0]

    def context(self, states: Tensor, turn: layers.Turn) -> list[tuple[Tensor, Tensor]]:
        """The same fused states give every layer its keys and values, with no norm of that layer's before them."""
        shape = self._shape
        weights = self._weights
        fused = layers.norm(weights, "fuse_norm", linear(weights, "fuse", states.flatten(1)), shape.eps)
        return [layers.keys_and_values(weights, f"layers.{index}", fused, shape, turn) for index in range(shape.layers)]

    def slots(self, x: Tensor, turn: layers.Turn, attend: layers.Attend) -> Tensor:
        """From an embedded block."""
        dflash = self._dflash
        weights = self._weights
        for index in range(self._shape.layers):
            layer = f"layers.{index}"
            x = x + self._branch(f"{layer}.attention", x, partial(self._attention, index, turn, attend))
            x = x + self._branch(f"{layer}.mlp", x, partial(gated, weights, layer, activation=functional.silu))

        x = layers.norm(weights, "norm", x[dflash.first_guess :], self._shape.eps)
        logits = linear(weights, "head", x).float() * dflash.logit_scale
        if cap := self._shape.logit_cap:
            logits = cap * torch.tanh(logits / cap)
        return torch.cat([logits, linear(weights, "selector", x).float()], dim=1) if dflash.selector_rank else logits

    def copy_page(self, source: int, target: int) -> None:
        copy_page(self._cache, source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        """A device's memory stays with the process."""

    def _likeliest(self, logits: Floats, count: int, bigrams: Floats | None = None) -> Ranking:
        if bigrams is None:
            return likeliest(torch.from_numpy(logits)[None], count)
        device = self._cache.device
        bias = linear(self._weights, "bigram", sent(bigrams, device).to(self._cache.dtype))
        return likeliest(sent(logits, device) + bias, count)

    def _turn(self, slots: range) -> layers.Turn:
        return layers.turn_at(self._shape.rope, torch.arange(slots.start, slots.stop, device=self._cache.device))

    def _branch(self, half: str, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        x = layers.norm(self._weights, f"{half}_norm", x, self._shape.eps)
        if not self._dflash.convolution:
            return run(x)
        taps, groups = self._dflash.convolution
        added = linear(self._weights, f"{half}_conv", x).unflatten(1, (2, taps, groups, 1))
        before, after = (self._weights[f"{half}_conv.base"].unflatten(2, (groups, -1)) + added).flatten(3).unbind(1)
        return _convolved(run(_convolved(x, before)), after)

    def _attention(self, index: int, turn: layers.Turn, attend: layers.Attend, x: Tensor) -> Tensor:
        layer = f"layers.{index}"
        weights = self._weights
        queries = layers.finish_heads(weights, f"{layer}.q", linear(weights, f"{layer}.q", x), self._shape, turn)
        attended = attend(index, queries, *layers.keys_and_values(weights, layer, x, self._shape, turn))
        return linear(weights, f"{layer}.out", attended.flatten(-2))


def _convolved(x: Tensor, kernels: Tensor) -> Tensor:
    """`kernels` is [row, tap, channel], where tap k weighs the row k before."""
    earlier = [functional.pad(x, (0, 0, tap, 0))[: len(x)] for tap in range(kernels.shape[1])]
    return (kernels * torch.stack(earlier, dim=1)).sum(1)
