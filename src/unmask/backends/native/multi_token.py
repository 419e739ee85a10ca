"""A model's multi-token head on the C++ core."""

from collections.abc import Sequence

import numpy as np

from unmask import _core
from unmask.backends.guesses import CANDIDATES, Ranking
from unmask.backends.interface import Segment
from unmask.backends.native.backend import NativeBackend
from unmask.backends.native.drafting import likeliest, normed, product
from unmask.backends.native.packed_cache import cached
from unmask.backends.native.packed_model import pack_layer
from unmask.backends.native.packing import Head, Packer, matrix_of
from unmask.backends.native.stack import Stack
from unmask.loading.multi_token import HeadWeights
from unmask.storage import Floats, Tensors


class NativeHead:
    def __init__(self, head: HeadWeights, model: NativeBackend) -> None:
        self.keeps_keys = head.keeps_keys
        self._shape = shape = head.architecture
        self._model = model
        width = model.architecture.hidden
        # No probe can reach it without the whole model, so it is not balanced, and is never held in four bits.
        weights = "float32" if model.weights == "float32" else "int8"
        sizes = [head.weight_count * np.dtype(weights).itemsize]
        packed = cached(head, [], f"{weights}-head", sizes, lambda *_: _pack(head, Packer(model.machine, weights)))
        self._fuse = matrix_of(packed, "fuse", 2 * width)
        self._widen = matrix_of(packed, "widen", shape.hidden) if "widen.weight" in head.names else None
        self._head = model.head
        if "head.weight" in head.names:
            self._head = Head(matrix_of(packed, "head", shape.hidden), np.ones(shape.hidden, np.float32))
        outer = (name for name in head.names if name.endswith("norm.weight") and not name.startswith("layers."))
        self._gains = {name.removesuffix(".weight"): head.read(name) for name in outer}
        self._gains["model_norm"] = head.model.read("norm.weight")
        self._stack = Stack(model.machine, shape, packed, model.page_count, weights != "float32", lender=model.stack)

    def observe(self, segment: Segment, outputs: Floats) -> Floats:
        states = self._normed("model_norm", outputs)
        if self.keeps_keys:
            self._stack.run([segment], self._fused(segment, states), marks=_core.NO_LOGITS)
        return states[-1]

    def step(self, segment: Segment, states: Floats, ranked: bool) -> tuple[Floats, Ranking]:
        machine = self._model.machine
        x = self._fused(segment, states)
        self._stack.run([segment], x)
        x = self._normed("norm", x)
        states = product(machine, self._widen, x, states.shape[1]) if self._widen else x
        if not ranked:
            return states, []
        logits = product(machine, self._head.matrix, x * self._head.balance, self._shape.vocabulary)
        return states, likeliest(machine, logits, CANDIDATES)

    def copy_page(self, source: int, target: int) -> None:
        self._stack.copy_page(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        if self.keeps_keys:
            self._stack.empty_pages(pages)

    def _fused(self, segment: Segment, states: Floats) -> Floats:
        model = self._model
        embedded = model.embedding[[row.token for row in segment.rows]] * np.float32(model.architecture.embedding_scale)
        joined = np.hstack([self._normed("token_norm", embedded), self._normed("state_norm", states)])
        return product(model.machine, self._fuse, joined, self._shape.hidden)

    def _normed(self, norm: str, x: Floats) -> Floats:
        return normed(x, self._gains[norm], self._shape.eps) if norm in self._gains else x


def _pack(head: HeadWeights, packer: Packer) -> Tensors:
    for index in range(head.architecture.layers):
        yield from pack_layer(head.architecture, index, head.read, packer, None)
    for matrix in ("fuse", "widen", "head"):
        if f"{matrix}.weight" in head.names:
            yield from packer.matrix(matrix, head.read(f"{matrix}.weight"))
