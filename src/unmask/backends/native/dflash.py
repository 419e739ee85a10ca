"""A denoiser of DFlash's kind on the C++ core, with the model's own embedding and packed head.

Its layers are run from here, a product at a time: each takes far longer than its call.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from unmask import _core
from unmask.backends.guesses import Ranking
from unmask.backends.interface import Row, block_rows, causal_rows
from unmask.backends.native.backend import NativeBackend
from unmask.backends.native.balance import Balancer
from unmask.backends.native.drafting import likeliest, normed, product
from unmask.backends.native.packed_cache import cached
from unmask.backends.native.packed_model import pack_layer, packed_bytes
from unmask.backends.native.packing import Packer, matrix_of
from unmask.backends.native.stack import Stack
from unmask.backends.slots import SlotReader
from unmask.loading.dflash import DFlash
from unmask.storage import Floats, Table, Tensors


class NativeDFlash(SlotReader):
    def __init__(self, dflash: DFlash, model: NativeBackend) -> None:
        super().__init__(dflash)
        shape = self._shape
        self._embedding = embedding = model.embedding
        self._head = model.head
        self._machine = machine = model.machine
        weights = model.weights
        sizes = [packed_bytes(dataclasses.replace(shape, vocabulary=0), weights)]
        identity: list[object] = [shape.embedding_scale, dflash.target_fingerprint]  # balancing reads its embedding
        self._packed = cached(dflash, identity, weights, sizes, lambda *_: _pack(dflash, embedding, machine, weights))
        self._exact = {name: dflash.read(name) for name in dflash.names if name.endswith(("norm.weight", ".base"))}
        self._stack = Stack(machine, shape, self._packed, model.page_count, half=weights != "float32")

    def observe(self, pages: Sequence[int], start: int, states: Floats, following: Sequence[int]) -> Floats:
        shape = self._shape
        fused = self._product("fuse", states.reshape(len(states), -1), shape.hidden)
        width = shape.cached_per_token + shape.windowed_per_token
        context = self._product("context", self._normed("fuse_norm", fused), width)
        self._stack.inject([(pages, causal_rows([0] * len(states), start))], context)
        return np.empty(0, np.float32)

    def denoise(
        self, pages: Sequence[int], start: int, hidden_state: Floats, noisy: Sequence[int], match: int
    ) -> Floats:
        """A slot for each token after the last settled one."""
        dflash = self._dflash
        shape = self._shape
        tokens = self._block_of(noisy[0])
        x = self._embedding[tokens] * np.float32(shape.embedding_scale)
        for index, causal in enumerate(dflash.causal):
            rows = (causal_rows if causal else block_rows)(tokens, start)
            x += self._branch(f"layers.{index}.attention", x, partial(self._attention, index, pages, rows))
            x += self._branch(f"layers.{index}.mlp", x, partial(self._mlp, index))

        x = self._normed("norm", x[dflash.first_guess :])
        balanced = x * self._head.balance * np.float32(dflash.logit_scale)
        logits = product(self._machine, self._head.matrix, balanced, shape.vocabulary)
        if cap := shape.logit_cap:
            logits = np.tanh(logits / np.float32(cap)) * np.float32(cap)
        return np.hstack([logits, self._product("selector", x, rank)]) if (rank := dflash.selector_rank) else logits

    def copy_page(self, source: int, target: int) -> None:
        self._stack.copy_page(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self._stack.empty_pages(pages)

    def _likeliest(self, logits: Floats, count: int, bigrams: Floats | None = None) -> Ranking:
        rows = logits[None] if bigrams is None else logits + self._product("bigram", bigrams, len(logits))
        return likeliest(self._machine, rows, count)

    def _branch(self, half: str, x: Floats, run: Callable[[Floats], Floats]) -> Floats:
        """Balancing scales each channel, which a convolution over the slots lets through."""
        balanced = normed(x, self._packed[f"{half}_norm.weight"], self._shape.eps)
        if not self._dflash.convolution:
            return run(balanced)
        taps, groups = self._dflash.convolution
        added = self._product(f"{half}_conv", self._normed(f"{half}_norm", x), 2 * taps * groups)
        base = self._exact[f"{half}_conv.base"].reshape(2, taps, groups, -1)
        before, after = (base + added.reshape(len(x), 2, taps, groups, 1)).reshape(len(x), 2, taps, -1).swapaxes(0, 1)
        return _convolved(run(_convolved(balanced, before)), after)

    def _attention(self, index: int, pages: Sequence[int], rows: Sequence[Row], x: Floats) -> Floats:
        shape = self._shape
        projected = self._product(f"layers.{index}.qkv", x, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        return self._product(f"layers.{index}.out", self._stack.attend([(pages, rows)], index, projected), shape.hidden)

    def _mlp(self, index: int, x: Floats) -> Floats:
        inner = self._product(f"layers.{index}.gate_up", x, self._shape.specs[index].mlp, _core.Emit.SWIGLU)
        return self._product(f"layers.{index}.down", inner, self._shape.hidden)

    def _normed(self, norm: str, x: Floats) -> Floats:
        return normed(x, self._exact[f"{norm}.weight"], self._shape.eps)

    def _product(self, name: str, x: Floats, width: int, emit: _core.Emit = _core.Emit.STORE) -> Floats:
        return product(self._machine, matrix_of(self._packed, name, x.shape[1]), x, width, emit)


def _convolved(x: Floats, kernels: Floats) -> Floats:
    """`kernels` is [row, tap, channel], where tap k weighs the row k before."""
    out = kernels[:, 0] * x
    for tap in range(1, kernels.shape[1]):
        out[tap:] += kernels[tap:, tap] * x[:-tap]
    return out


def _pack(dflash: DFlash, embedding: Table, machine: _core.Machine, weights: str) -> Tensors:
    shape = dflash.architecture
    packer = Packer(machine, weights)
    balancer = None if weights == "float32" else Balancer(shape, embedding, machine)
    for index in range(shape.layers):
        yield from pack_layer(shape, index, dflash.read, packer, balancer)
    for name in dflash.names:
        if name.endswith(("fuse.weight", "_conv.weight", "selector.weight", "bigram.weight")):
            yield from packer.finer().matrix(name.removesuffix(".weight"), dflash.read(name))

    def every_layers(kind: str) -> Floats:
        return np.concatenate([dflash.read(f"layers.{i}.{part}.{kind}") for i in range(shape.layers) for part in "kv"])

    # The fused states skip the layers' norms, so they need keys and values that those have not been balanced with.
    bias = every_layers("bias") if "k" in shape.biased else None
    yield from packer.finer().matrix("context", every_layers("weight"), bias)
