"""Lays weights out for the kernels."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmask import _core
from unmask.storage import Floats, Tensors

Packed = Mapping[str, NDArray[Any]]
_Join = Callable[[Sequence[Floats]], Floats]

MIXER_INPUTS = ("q", "k", "v", "mixed", "out_gate")  # those that a layer has are one product, in this order
RATES = ("strength", "decay")


class Head(NamedTuple):
    matrix: _core.Matrix
    balance: Floats  # what a final norm must be multiplied by to go with it


class Packer:
    def __init__(self, machine: _core.Machine, weights: str) -> None:
        self._machine = machine
        self._weights = weights

    def finer(self) -> "Packer":
        """For the few matrices that four bits would harm most."""
        return Packer(self._machine, "int8") if self._weights == "int4" else self

    def matrix(self, name: str, weight: Floats, bias: Floats | None = None) -> Tensors:
        weight = _pad(weight, _core.TILE)
        tile_count = len(weight) // _core.TILE
        inputs = weight.shape[1]
        if self._weights == "float32":
            yield f"{name}.tiles", np.ascontiguousarray(weight.reshape(tile_count, _core.TILE, inputs).swapaxes(1, 2))
        else:
            tiles = np.empty((tile_count, -(-inputs // _core.GROUP), _core.GROUP_BYTES[self._weights]), np.uint8)
            scales = np.empty(len(weight), np.float32)
            self._machine.pack(weight, tiles, scales)
            yield from ((f"{name}.tiles", tiles), (f"{name}.scales", scales))
        if bias is not None:
            yield f"{name}.bias", _pad(bias, _core.TILE)

    def lone(self, weight: Floats) -> _core.Matrix:
        """A matrix that is used at once rather than stored."""
        return matrix_of(dict(self.matrix("", weight)), "", weight.shape[1])

    def layer(self, layer: str, tensors: Mapping[str, Floats], fine_inputs: bool = False) -> Tensors:
        """Fuses and packs the tensors of `Architecture.layer_shapes()`, but for the routed experts."""
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            if module in ("router", "mlp_gate"):  # a rounding error here would choose another expert
                yield from Packer(self._machine, "float32").matrix(f"{layer}.{module}", tensor)
            elif module in ("adapter_in", "adapter_out", "embedding_gate", "embedding_out"):
                yield from self.finer().matrix(f"{layer}.{module}", tensor)
            elif module == "convolution" or (tensor.ndim == 1 and not name.endswith(".bias")):
                yield f"{layer}.{name}", tensor
        for_inputs = self.finer() if fine_inputs else self
        yield from for_inputs._fused(f"{layer}.qkv", tensors, present(tensors, *MIXER_INPUTS), np.concatenate)
        if rates := present(tensors, *RATES):  # an error in a decay lasts for the rest of the text
            yield from self.finer()._fused(f"{layer}.rates", tensors, rates, np.concatenate)
        yield from self._fused(f"{layer}.out", tensors, ["out"])
        if present(tensors, "gate"):
            yield from self.mlp(layer, tensors)

    def mlp(self, owner: str, tensors: Mapping[str, Floats]) -> Tensors:
        yield from self._fused(f"{owner}.gate_up", tensors, ["gate", "up"], interleave)
        yield from self._fused(f"{owner}.down", tensors, ["down"])

    def _fused(
        self, name: str, tensors: Mapping[str, Floats], parts: list[str], join: _Join = itemgetter(0)
    ) -> Tensors:
        bias = join([tensors[f"{part}.bias"] for part in parts]) if f"{parts[0]}.bias" in tensors else None
        return self.matrix(name, join([tensors[f"{part}.weight"] for part in parts]), bias)


def present(tensors: Mapping[str, Floats], *modules: str) -> list[str]:
    return [module for module in modules if f"{module}.weight" in tensors]


def interleave(gate_and_up: Sequence[Floats]) -> Floats:
    """Puts 16 gates and their 16 values in each tile, so that SwiGLU is applied as the tile is finished."""
    rest = gate_and_up[0].shape[1:]
    panels = [_pad(part, _core.PANEL).reshape(-1, _core.PANEL, *rest) for part in gate_and_up]
    return np.stack(panels, axis=1).reshape(-1, *rest)


def matrix_of(packed: Packed, name: str, inputs: int) -> _core.Matrix:
    return _core.Matrix(packed[f"{name}.tiles"], packed.get(f"{name}.scales"), packed.get(f"{name}.bias"), inputs)


def _pad(rows: Floats, multiple: int) -> Floats:
    missing = -len(rows) % multiple
    return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), np.float32)]) if missing else rows
