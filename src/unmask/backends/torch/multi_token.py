"""A model's multi-token head on the model's own device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unmask.backends.guesses import CANDIDATES, Ranking
from unmask.backends.interface import Row, Segment
from unmask.backends.torch import layers
from unmask.backends.torch.attention import PagedAttention, copy_page
from unmask.backends.torch.backend import TorchBackend
from unmask.backends.torch.drafting import likeliest
from unmask.backends.torch.products import linear
from unmask.backends.torch.transfer import received, sent
from unmask.loading.multi_token import HeadWeights
from unmask.storage import Floats


class TorchHead:
    def __init__(self, head: HeadWeights, model: TorchBackend) -> None:
        self._shape = shape = head.architecture
        borrowed = {name: model.tensors[name] for name in ("embed.weight", "head.weight")}
        with model.fitting(head.name):
            self._weights = model.on_device(head, head.names) | borrowed
            self._cache = model.new_cache(1, shape.kv_heads, shape.head_dim)
        self._weights["model_norm.weight"] = model.tensors["norm.weight"]

    @torch.no_grad()
    def observe(self, pages: Sequence[int], rows: Sequence[Row], outputs: Floats) -> Floats:
        states = self._normed("model_norm", self._sent(outputs))
        self._run(pages, rows, states)
        return received([states[-1:]])[0]

    @torch.no_grad()
    def step(self, pages: Sequence[int], rows: Sequence[Row], states: Floats) -> Floats:
        return received([self._normed("norm", self._run(pages, rows, self._sent(states)))])[0]

    @torch.no_grad()
    def likeliest(self, states: Floats) -> Ranking:
        return likeliest(linear(self._weights, "head", self._sent(states)), CANDIDATES)

    def copy_page(self, source: int, target: int) -> None:
        copy_page(self._cache, source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        """A device's memory stays with the process."""

    def _run(self, pages: Sequence[int], rows: Sequence[Row], states: Tensor) -> Tensor:
        shape = self._shape
        device = self._cache.device
        tokens, positions = sent(np.array([(row.token, row.position) for row in rows]), device).T
        embedded = layers.embed(self._weights, tokens, shape)
        joined = torch.cat([self._normed("token_norm", embedded), self._normed("state_norm", states)], dim=1)
        attend = PagedAttention([Segment(pages, list(rows), [])], self._cache, device)
        turn = layers.turn_at(shape.rope, positions)
        return layers.run_layer(self._weights, 0, linear(self._weights, "fuse", joined), shape, turn, attend)

    def _sent(self, states: Floats) -> Tensor:
        return sent(states, self._cache.device).to(self._cache.dtype)

    def _normed(self, norm: str, x: Tensor) -> Tensor:
        return layers.norm(self._weights, norm, x, self._shape.eps)
