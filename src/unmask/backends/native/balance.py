"""Rescales a model's channels before it is quantised, without changing what it computes.

A product is unchanged if an input channel is divided by s and its weights are multiplied by s. Rounding error is
least when s is the square root of the ratio of their sizes. The division is folded into the norm, or into the rows
that produce the channel, so it costs nothing at run time.
"""

import dataclasses

import numpy as np

from unmask import _core
from unmask.backends.interface import causal_rows, pages_for
from unmask.backends.native.packing import MIXER_INPUTS, RATES, Packer, present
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
        self.states = embedding[self._probe] * np.float32(architecture.embedding_scale)  # after the layers so far
        self._mlp_gains = self._mlp_scales = np.ones(architecture.hidden, np.float32)

    def layer(self, spec: LayerSpec, tensors: dict[str, Floats]) -> None:
        """Rescales the next layer's tensors in place, but for its routed experts."""
        before = self._channel_sizes()
        self._pass_probe(spec, tensors)
        between = (before + self._channel_sizes()) / 2

        def fold_into(norm: str, sizes: Floats, *modules: str) -> Floats:
            """Divides a norm by the scales that suit those of `modules` that read it."""
            gains = tensors[f"{norm}.weight"]
            readers = [tensors[f"{module}.weight"] for module in present(tensors, *modules)]
            scales = _scales(sizes * np.abs(gains), _column_sizes(*readers) if readers else np.ones_like(gains))
            tensors[f"{norm}.weight"] = gains / scales
            return scales

        scales = fold_into("attention_norm", before, *MIXER_INPUTS)
        for module in present(tensors, *MIXER_INPUTS, *RATES):
            tensors[f"{module}.weight"] *= scales

        self._mlp_gains = tensors["mlp_norm.weight"]
        self._mlp_scales = fold_into("mlp_norm", between, "gate", "up")
        if spec.mlp:
            self.mlp(tensors)
        if spec.experts and spec.experts.apart:
            self._mlp_gains = tensors["experts_norm.weight"]
            self._mlp_scales = fold_into("experts_norm", between)
        else:
            for module in present(tensors, "router", "mlp_gate"):
                tensors[f"{module}.weight"] *= self._mlp_scales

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

    def _pass_probe(self, spec: LayerSpec, tensors: dict[str, Floats]) -> None:
        """It passes by whatever is not in memory: routed experts, another layer's keys, a table of embeddings."""
        if spec.kv_from is not None:
            return
        packed = dict(Packer(self._machine, "int8").layer("layers.0", tensors))
        specs = (dataclasses.replace(spec, experts=None),)
        shape = dataclasses.replace(self._architecture, specs=specs, adapter=None, layer_embedding=0)
        pages = range(pages_for(_PROBE_TOKENS))
        stack = Stack(self._machine, shape, packed, len(pages), half=True)
        stack.forward([(pages, causal_rows(self._probe, 0))], self.states)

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
