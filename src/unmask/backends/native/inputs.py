"""What lies between a row's token and the first layer: embeddings, and what a canvas predicted a step before."""

from collections.abc import Sequence

import numpy as np

from unmask import _core
from unmask.backends.interface import Segment
from unmask.backends.native.packing import Packed, Packer, matrix_of
from unmask.families.architecture import Architecture
from unmask.loading.tensors import StoredTensors
from unmask.storage import Floats, Tensors

_TOKENS_AT_ONCE = 8192  # of the embedding table, when it is turned on its side
_MIN_LOGIT = -30  # below the largest. Less would add nothing but denormals


def input_weight_count(shape: Architecture) -> int:
    """Of what `pack_inputs` yields."""
    sideways = shape.vocabulary * shape.hidden if shape.self_conditioning else 0
    return sideways + sum(size[0] * size[1] for size in shape.input_shapes().values() if len(size) == 2)


def pack_inputs(checkpoint: StoredTensors, packer: Packer) -> Tensors:
    shape = checkpoint.architecture
    tensors = {name: checkpoint.read(name) for name in shape.input_shapes()}
    yield from ((name, tensor) for name, tensor in tensors.items() if tensor.ndim == 1)
    if shape.layer_embedding:
        yield from packer.matrix("layer_projection", tensors["layer_projection.weight"])
    if shape.self_conditioning:
        yield from packer.mlp("conditioning", {name.removeprefix("conditioning."): t for name, t in tensors.items()})
        for start in range(0, shape.vocabulary, _TOKENS_AT_ONCE):
            rows = checkpoint.read("embed.weight", start, start + _TOKENS_AT_ONCE)
            yield from packer.matrix(f"sideways.{start}", np.ascontiguousarray(rows.T))


class Inputs:
    def __init__(self, checkpoint: StoredTensors, packed: Packed, machine: _core.Machine) -> None:
        self._shape = shape = checkpoint.architecture
        self._packed = packed
        self._machine = machine
        self.embedding = checkpoint.table("embed.weight")
        self._layer_table = checkpoint.table("layer_embed.weight") if shape.layer_embedding else None

    def __call__(self, segments: Sequence[Segment]) -> tuple[Floats, Floats | None]:
        """The rows' embeddings, and their further ones for each layer."""
        tokens = [row.token for segment in segments for row in segment.rows]
        x = self.embedding[tokens]
        if self._shape.embedding_scale != 1:
            x *= np.float32(self._shape.embedding_scale)
        if self._shape.self_conditioning:
            ends = np.cumsum([len(segment.rows) for segment in segments])
            for segment, own in zip(segments, np.split(x, ends[:-1]), strict=True):
                if segment.denoising:
                    self._condition(own, segment.carry)
        return x, self._for_layers(tokens, x)

    def expected_embeddings(self, logits: Floats) -> Floats:
        """What a canvas carries to its next step: a hundredth the size of its logits, which this overwrites."""
        logits -= logits.max(axis=1, keepdims=True)
        odds = np.exp(np.maximum(logits, _MIN_LOGIT, out=logits), out=logits)
        total = np.zeros((len(odds), self._shape.hidden), np.float32)
        for start in range(0, odds.shape[1], _TOKENS_AT_ONCE):
            piece = np.ascontiguousarray(odds[:, start : start + _TOKENS_AT_ONCE])
            matrix = matrix_of(self._packed, f"sideways.{start}", piece.shape[1])
            self._machine.multiply(matrix, piece, total, _core.Emit.ADD)
        return total * (np.float32(self._shape.embedding_scale) / odds.sum(axis=1, keepdims=True))

    def _condition(self, x: Floats, expected: object) -> None:
        shape = self._shape
        if isinstance(expected, np.ndarray):
            inner = np.empty((len(x), shape.self_conditioning), np.float32)
            gating = _core.Emit.GEGLU if shape.activation == "gelu" else _core.Emit.SWIGLU
            gate_up = matrix_of(self._packed, "conditioning.gate_up", shape.hidden)
            down = matrix_of(self._packed, "conditioning.down", shape.self_conditioning)
            norm = self._packed["conditioning.mlp_norm.weight"]
            self._machine.multiply(gate_up, expected, inner, gating, norm, shape.eps)
            self._machine.multiply(down, inner, x, _core.Emit.ADD)
        x[:] = _unit_rows(x, shape.eps)

    def _for_layers(self, tokens: Sequence[int], x: Floats) -> Floats | None:
        if self._layer_table is None:
            return None
        shape = self._shape
        size = (len(x), shape.layers, shape.layer_embedding)
        projected = np.empty((len(x), shape.layers * shape.layer_embedding), np.float32)
        self._machine.multiply(matrix_of(self._packed, "layer_projection", shape.hidden), x, projected)
        projected *= np.float32(shape.hidden**-0.5)
        normed = _unit_rows(projected.reshape(size), shape.eps) * self._packed["layer_projection_norm.weight"]
        looked_up = self._layer_table[tokens].reshape(size) * np.float32(shape.layer_embedding**0.5)
        return (normed + looked_up) * np.float32(0.5**0.5)


def _unit_rows(x: Floats, eps: float) -> Floats:
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(eps))
