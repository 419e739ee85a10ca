"""A model's multi-token head on the C++ core."""

from collections.abc import Sequence

import numpy as np

from unmask import _core
from unmask.backends.guesses import CANDIDATES, Ranking
from unmask.backends.interface import Row
from unmask.backends.native.backend import NativeBackend
from unmask.backends.native.drafting import likeliest, normed, product
from unmask.backends.native.packed_cache import cached
from unmask.backends.native.packed_model import pack_layer
from unmask.backends.native.packing import Packer, matrix_of
from unmask.backends.native.stack import Stack
from unmask.loading.multi_token import HeadWeights
from unmask.storage import Floats, Tensors


class NativeHead:
    def __init__(self, head: HeadWeights, model: NativeBackend) -> None:
        self._shape = shape = head.architecture
        self._model = model
        # No probe can reach it without the whole model, so it is not balanced, and is never held in four bits.
        weights = "float32" if model.weights == "float32" else "int8"
        packer = Packer(model.machine, weights)

        def pack(*_: object) -> Tensors:
            yield from pack_layer(shape, 0, head.read, packer, None)
            yield from packer.matrix("fuse", head.read("fuse.weight"))

        packed = cached(head, [], f"{weights}-head", [head.weight_count * (4 if weights == "float32" else 1)], pack)
        self._fuse = matrix_of(packed, "fuse", 2 * shape.hidden)
        self._gains = {name: head.read(f"{name}.weight") for name in ("token_norm", "state_norm", "norm")}
        self._gains["model_norm"] = head.model.read("norm.weight")
        self._stack = Stack(model.machine, shape, packed, model.page_count, half=weights != "float32")

    def observe(self, pages: Sequence[int], rows: Sequence[Row], outputs: Floats) -> Floats:
        states = self._normed("model_norm", outputs)
        self._stack.forward([(pages, rows)], self._fused(rows, states), marks=_core.NO_LOGITS)
        return states[-1:]

    def step(self, pages: Sequence[int], rows: Sequence[Row], states: Floats) -> Floats:
        x = self._fused(rows, states)
        self._stack.forward([(pages, rows)], x)
        return self._normed("norm", x)

    def likeliest(self, states: Floats) -> Ranking:
        machine = self._model.machine
        matrix, balance = self._model.head
        return likeliest(machine, product(machine, matrix, states * balance, self._shape.vocabulary), CANDIDATES)

    def copy_page(self, source: int, target: int) -> None:
        self._stack.copy_page(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self._stack.empty_pages(pages)

    def _fused(self, rows: Sequence[Row], states: Floats) -> Floats:
        embedded = self._model.embedding[[row.token for row in rows]]
        joined = np.hstack([self._normed("token_norm", embedded), self._normed("state_norm", states)])
        return product(self._model.machine, self._fuse, joined, self._shape.hidden)

    def _normed(self, norm: str, x: Floats) -> Floats:
        return normed(x, self._gains[norm], self._shape.eps)
