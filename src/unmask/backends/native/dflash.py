"""A DFlash denoiser on the C++ core, with the model's own embedding and packed head."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from unmask import _core
from unmask.backends.guesses import refined
from unmask.backends.interface import Guess, block_rows, causal_rows
from unmask.backends.native.backend import NativeBackend
from unmask.backends.native.balance import Balancer
from unmask.backends.native.packed_cache import cached
from unmask.backends.native.packed_model import pack_layer, packed_bytes
from unmask.backends.native.packing import Packer, matrix_of
from unmask.backends.native.stack import Stack
from unmask.loading.dflash import DFlash
from unmask.storage import Floats, Table, Tensors


class NativeDFlash:
    def __init__(self, dflash: DFlash, model: NativeBackend) -> None:
        self.hidden_layers = dflash.hidden_layers
        self.block = dflash.block
        self._shape = shape = dflash.architecture
        self._mask = dflash.mask
        self._embedding = embedding = model.embedding
        self._head = head = model.head
        self._machine = machine = model.machine
        weights = model.weights
        sizes = [packed_bytes(dataclasses.replace(shape, vocabulary=0), weights)]
        packed = cached(dflash, [], weights, sizes, lambda *_: _pack(dflash, embedding, machine, weights))
        self._fuse = matrix_of(packed, "fuse", len(self.hidden_layers) * shape.hidden)
        self._context = matrix_of(packed, "context", shape.hidden)
        self._fuse_norm = packed["fuse_norm.weight"]
        self._norm = dflash.read("norm.weight") * head.balance
        self._stack = Stack(machine, shape, packed, model.page_count, half=weights != "float32")

    def observe(self, pages: Sequence[int], start: int, states: Floats, following: Sequence[int]) -> Floats:
        fused = np.empty((len(states), self._shape.hidden), np.float32)
        context = np.empty((len(states), self._shape.cached_per_token), np.float32)
        self._machine.multiply(self._fuse, states.reshape(len(states), -1), fused)
        self._machine.multiply(self._context, fused, context, norm=self._fuse_norm, eps=self._shape.eps)
        self._stack.inject([(pages, causal_rows([0] * len(states), start))], context)
        return np.empty(0, np.float32)

    def denoise(
        self, pages: Sequence[int], start: int, hidden_state: Floats, noisy: Sequence[int], match: int
    ) -> Floats:
        """The logits of each mask after the last settled token."""
        tokens = [noisy[0], *[self._mask] * (self.block - 1)]
        x = self._embedding[tokens]
        logits = np.empty((self.block - 1, self._shape.vocabulary), np.float32)
        self._stack.forward([(pages, block_rows(tokens, start))], x)
        self._machine.multiply(self._head.matrix, x[1:], logits, norm=self._norm, eps=self._shape.eps)
        return logits

    def refine(
        self, slot: Floats, memories: Floats | None, tokens: Sequence[int], guesses: Sequence[Sequence[Guess]]
    ) -> tuple[Floats, list[dict[int, float]]]:
        return refined(slot, guesses)

    def copy_page(self, source: int, target: int) -> None:
        self._stack.copy_page(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self._stack.empty_pages(pages)


def _pack(dflash: DFlash, embedding: Table, machine: _core.Machine, weights: str) -> Tensors:
    shape = dflash.architecture
    packer = Packer(machine, weights)
    balancer = None if weights == "float32" else Balancer(shape, embedding, machine)
    for index in range(shape.layers):
        yield from pack_layer(shape, index, dflash.read, packer, balancer)
    yield from packer.finer().matrix("fuse", dflash.read("fuse.weight"))
    yield "fuse_norm.weight", dflash.read("fuse_norm.weight")

    def every_layers(kind: str) -> Floats:
        return np.concatenate([dflash.read(f"layers.{i}.{part}.{kind}") for i in range(shape.layers) for part in "kv"])

    # The fused states skip the layers' norms, so they need keys and values that those have not been balanced with.
    bias = every_layers("bias") if "k" in shape.biased else None
    yield from packer.finer().matrix("context", every_layers("weight"), bias)
