"""A model's multi-token head on the model's own device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unmask.backends.guesses import CANDIDATES, Ranking
from unmask.backends.interface import Segment
from unmask.backends.torch import layers
from unmask.backends.torch.attention import LayeredAttention, copy_page
from unmask.backends.torch.backend import TorchBackend
from unmask.backends.torch.drafting import likeliest
from unmask.backends.torch.products import linear
from unmask.backends.torch.transfer import received, sent
from unmask.loading.multi_token import HeadWeights
from unmask.storage import Floats


class TorchHead:
    def __init__(self, head: HeadWeights, model: TorchBackend) -> None:
        self.keeps_keys = head.keeps_keys
        self._shape = shape = head.architecture
        self._model = model
        borrowed = {"head.weight": model.tensors["head.weight"], "model_norm.weight": model.tensors["norm.weight"]}
        with model.fitting(head.name):
            self._weights = borrowed | model.on_device(head, head.names)
            self._cache = model.new_cache(shape.layers * head.keeps_keys, shape.kv_heads, shape.head_dim)
        self._caches = {
            index: self._cache[index] if spec.kv_from is None else model.cache_of(spec.kv_from)
            for index, spec in enumerate(shape.specs)
        }

    @torch.no_grad()
    def observe(self, segment: Segment, outputs: Floats) -> Floats:
        states = self._normed("model_norm", self._sent(outputs))
        if self.keeps_keys:
            self._run(segment, states)
        return received([states[-1]])[0]

    @torch.no_grad()
    def step(self, segment: Segment, states: Floats, ranked: bool) -> tuple[Floats, Ranking]:
        x = self._normed("norm", self._run(segment, self._sent(states)))
        [states] = received([linear(self._weights, "widen", x) if "widen.weight" in self._weights else x])
        return states, likeliest(linear(self._weights, "head", x), CANDIDATES) if ranked else []

    def copy_page(self, source: int, target: int) -> None:
        copy_page(self._cache, source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        """A device's memory stays with the process."""

    def _run(self, segment: Segment, states: Tensor) -> Tensor:
        shape = self._shape
        model = self._model
        tokens, positions = sent(np.array([(row.token, row.position) for row in segment.rows]), model.device).T
        embedded = layers.embed(model.tensors, tokens, model.architecture)
        joined = torch.cat([self._normed("token_norm", embedded), self._normed("state_norm", states)], dim=1)
        x = linear(self._weights, "fuse", joined)
        attend = LayeredAttention(shape, [segment], self._caches, model.device)
        turns = {rope: layers.turn_at(rope, positions) for rope in shape.ropes}
        for index, spec in enumerate(shape.specs):
            x = layers.run_layer(self._weights, index, x, shape, turns[shape.heads_of(spec).rope], attend)
        return x

    def _sent(self, states: Floats) -> Tensor:
        return sent(states, self._model.device).to(self._model.dtype)

    def _normed(self, norm: str, x: Tensor) -> Tensor:
        return layers.norm(self._weights, norm, x, self._shape.eps) if f"{norm}.weight" in self._weights else x
