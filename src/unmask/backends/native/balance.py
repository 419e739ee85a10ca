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
from unmask.checkpoint import Checkpoint
from unmask.storage import Floats

_PROBE_TOKENS = 128


class Balancer:
    """Learns the channels' sizes by passing random tokens through the layers, which must be taken in order.

    Outlier channels belong to the model, not to the text: real text does hardly better.
    """

    def __init__(self, checkpoint: Checkpoint, machine: _core.Machine) -> None:
        self._machine = machine
        self._one_layer = dataclasses.replace(checkpoint.architecture, layers=1)
        common = -(-checkpoint.architecture.vocabulary // 4)  # low ids are the frequent tokens
        self._probe = np.random.default_rng(0).integers(0, common, _PROBE_TOKENS).tolist()
        self._x = checkpoint.table("embed.weight")[self._probe]

    def layer(self, tensors: dict[str, Floats]) -> None:
        """Rescales the next layer's tensors in place."""
        before = self._channel_sizes()
        packed = dict(Packer(self._machine, "int8").layer("layers.0", tensors))
        pages = range(pages_for(_PROBE_TOKENS))
        stack = Stack(self._machine, self._one_layer, packed, len(pages), half=True)
        stack.forward([(pages, causal_rows(self._probe, 0))], self._x)

        inputs = {"attention_norm": (before, "q k v"), "mlp_norm": ((before + self._channel_sizes()) / 2, "gate up")}
        reach: dict[str, Floats] = {}
        for norm, (sizes, names) in inputs.items():
            gains, matrices = tensors[f"{norm}.weight"], {name: tensors[f"{name}.weight"] for name in names.split()}
            reach |= {name: _size(matrix * gains, axis=1) for name, matrix in matrices.items()}
            scales = _scales(sizes * np.abs(gains), _size(np.concatenate(list(matrices.values())), axis=0))
            gains /= scales
            for matrix in matrices.values():
                matrix *= scales

        # A hidden channel of the MLP is about as large as the product of the two rows that make it.
        scales = _scales(reach["gate"] * reach["up"], _size(tensors["down.weight"], axis=0))
        tensors["down.weight"] *= scales
        tensors["up.weight"] /= scales[:, None]
        if "up.bias" in tensors:
            tensors["up.bias"] /= scales

    def head_scales(self, gains: Floats, some_rows: Floats) -> Floats:
        """What to divide the final norm by, and to multiply the head by."""
        return _scales(self._channel_sizes() * np.abs(gains), _size(some_rows, axis=0))

    def _channel_sizes(self) -> Floats:
        x = self._x[1:]  # the first token is an attention sink, and unlike the rest
        return _size(x / (_size(x, axis=1)[:, None] + 1e-20), axis=0)


def _size(x: Floats, axis: int) -> Floats:
    return np.sqrt(np.square(x).mean(axis=axis))


def _scales(inputs: Floats, weights: Floats) -> Floats:
    def relative(sizes: Floats) -> Floats:
        return np.nan_to_num(sizes / (sizes.mean() + 1e-20)) + np.float32(0.01)

    return np.sqrt(relative(inputs) / relative(weights))
