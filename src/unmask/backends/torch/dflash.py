"""A DFlash denoiser on the model's own device."""

from collections.abc import Sequence

import numpy as np
import torch

from unmask.backends.guesses import refined
from unmask.backends.interface import Guess, Segment, block_rows
from unmask.backends.torch import layers
from unmask.backends.torch.attention import PagedAttention, copy_page, places
from unmask.backends.torch.backend import TorchBackend
from unmask.loading.dflash import DFlash
from unmask.storage import Floats


class TorchDFlash:
    def __init__(self, dflash: DFlash, model: TorchBackend) -> None:
        self.hidden_layers = dflash.hidden_layers
        self.block = dflash.block
        self._shape = shape = dflash.architecture
        self._mask = dflash.mask
        borrowed = {name: model.tensors[name] for name in ("embed.weight", "head.weight")}
        with model.fitting(dflash.name):
            self._weights = model.on_device(dflash, dflash.names) | borrowed
            self._cache = model.new_cache(shape.layers, shape.kv_heads, shape.head_dim)

    @torch.no_grad()
    def observe(self, pages: Sequence[int], start: int, states: Floats, following: Sequence[int]) -> Floats:
        """The same fused states give every layer its keys and values, with no norm of that layer's before them."""
        shape = self._shape
        weights = self._weights
        slots = range(start, start + len(states))
        joined = torch.from_numpy(states).to(self._cache).flatten(1)
        fused = layers.norm(weights, "fuse_norm", layers.linear(weights, "fuse", joined), shape.eps)
        turn = layers.turn_at(shape.rope, torch.tensor(slots, device=joined.device))
        where = places(pages, slots)
        for layer, (keys, values) in enumerate(self._cache):
            keys[where], values[where] = layers.keys_and_values(weights, f"layers.{layer}", fused, shape, turn)
        return np.empty(0, np.float32)  # all that it knows is in its cache

    @torch.no_grad()
    def denoise(
        self, pages: Sequence[int], start: int, hidden_state: Floats, noisy: Sequence[int], match: int
    ) -> Floats:
        """The logits of each mask after the last settled token."""
        shape = self._shape
        device = self._cache.device
        tokens = [noisy[0], *[self._mask] * (self.block - 1)]
        attend = PagedAttention([Segment(pages, block_rows(tokens, start), [])], self._cache, device)
        turn = layers.turn_at(shape.rope, torch.arange(start, start + self.block, device=device))
        x = self._weights["embed.weight"][tokens]
        for layer in range(shape.layers):
            x = layers.run_layer(self._weights, layer, x, shape, turn, attend)
        return layers.logits(self._weights, x[1:], shape.eps).cpu().numpy()

    def refine(
        self, slot: Floats, memories: Floats | None, tokens: Sequence[int], guesses: Sequence[Sequence[Guess]]
    ) -> tuple[Floats, list[dict[int, float]]]:
        return refined(slot, guesses)

    def copy_page(self, source: int, target: int) -> None:
        copy_page(self._cache, source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        """A device's memory stays with the process."""
