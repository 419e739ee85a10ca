"""Rescales a model's channels before it is quantised, without changing what it computes.

A product is unchanged if an input channel is divided by s and its weights are multiplied by s. Rounding error is
least when s is the square root of the ratio of their sizes. The division is folded into the norm, or into the rows
that produce the channel, so it costs nothing at run time.
"""

import dataclasses

import numpy as np

from unmask import _core
from unmask.backends.interface import causal_rows, pages_for
from unmask.backends.native.packing import Packer
from unmask.backends.native.stack import Stack
from unmask.families.architecture import Architecture, LayerSpec
from unmask.storage import Floats, Table

_PROBE_TOKENS = 128


class Balancer:
    """Learns the channels' sizes by passing random tokens through the layers, which must be taken in order.

    Outlier channels belong to the model, not to the text: real text does hardly better.
    """

    def __init__(self, architecture: Architecture, embedding: Table, machine: _core.Machine) -> None:
        self._machine = machine
        self._architecture = architecture
        common = -(-architecture.vocabulary // 4)  # low ids are the frequent tokens
        self._probe = np.random.default_rng(0).integers(0, common, _PROBE_TOKENS).tolist()
        self.states = embedding[self._probe]  # the probe's, after the layers so far
        self._mlp_gains = self._mlp_scales = np.ones(architecture.hidden, np.float32)

    def layer(self, spec: LayerSpec, tensors: dict[str, Floats]) -> None:
        """Rescales the next layer's tensors in place, but for its routed experts."""
        before = self._channel_sizes()
        packed = dict(Packer(self._machine, "int8").layer("layers.0", tensors))
        # The probe passes the routed experts by: they would all have to be in memory at once.
        shape = dataclasses.replace(self._architecture, specs=(dataclasses.replace(spec, experts=None),), adapter=None)
        pages = range(pages_for(_PROBE_TOKENS))
        stack = Stack(self._machine, shape, packed, len(pages), half=True)
        stack.forward([(pages, causal_rows(self._probe, 0))], self.states)

        def scales_before(norm: str, sizes: Floats, *names: str) -> Floats:
            readers = [tensors[f"{name}.weight"] for name in names]
            return _scales(sizes * np.abs(tensors[f"{norm}.weight"]), _column_sizes(*readers))

        scales = scales_before("attention_norm", before, "q", "k", "v")
        tensors["attention_norm.weight"] /= scales
        for name in ("q", "k", "v"):
            tensors[f"{name}.weight"] *= scales

        self._mlp_gains = tensors["mlp_norm.weight"]
        self._mlp_scales = scales_before("mlp_norm", (before + self._channel_sizes()) / 2, "gate", "up")
        tensors["mlp_norm.weight"] = self._mlp_gains / self._mlp_scales
        if "router.weight" in tensors:
            tensors["router.weight"] *= self._mlp_scales
        self.mlp(tensors)

    def mlp(self, tensors: dict[str, Floats]) -> None:
        """Rescales in place an MLP of the latest layer: its own, or one of its experts."""
        gate, up, down = (tensors[f"{name}.weight"] for name in ("gate", "up", "down"))
        # A hidden channel is about as large as the product of the two rows that make it.
        reach = _row_sizes(gate, self._mlp_gains) * _row_sizes(up, self._mlp_gains)
        scales = _scales(reach, _column_sizes(down))
        gate *= self._mlp_scales
        up *= self._mlp_scales
        up /= scales[:, None]
        down *= scales
        if "up.bias" in tensors:
            tensors["up.bias"] /= scales

    def head_scales(self, gains: Floats, some_rows: Floats) -> Floats:
        """What to divide the final norm by, and to multiply the head by."""
        return _scales(self._channel_sizes() * np.abs(gains), _column_sizes(some_rows))

    def _channel_sizes(self) -> Floats:
        x = self.states[1:]  # the first token is an attention sink, and unlike the rest
        return _column_sizes(x / (_row_sizes(x, np.ones_like(x[0]))[:, None] + 1e-20))


# Sizes are root mean squares. With einsum they need no copy of a matrix, which would take longer than the sum.
def _column_sizes(*matrices: Floats) -> Floats:
    squares = np.sum([np.einsum("ij,ij->j", matrix, matrix) for matrix in matrices], axis=0)
    return np.sqrt(squares / sum(map(len, matrices)))


def _row_sizes(matrix: Floats, gains: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij,j->i", matrix, matrix, np.square(gains)) / len(gains))


def _scales(inputs: Floats, weights: Floats) -> Floats:
    def relative(sizes: Floats) -> Floats:
        return np.nan_to_num(sizes / (sizes.mean() + 1e-20)) + np.float32(0.01)

    return np.sqrt(relative(inputs) / relative(weights))
