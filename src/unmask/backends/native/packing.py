"""Lays weights out for the kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmask import _core
from unmask.storage import Floats, Tensors

Packed = Mapping[str, NDArray[Any]]


class Packer:
    def __init__(self, machine: _core.Machine, weights: str) -> None:
        self._machine = machine
        self._int8 = weights == "int8"

    def matrix(self, name: str, weight: Floats, bias: Floats | None = None) -> Tensors:
        weight = _pad(weight, _core.TILE)
        tile_count, inputs = len(weight) // _core.TILE, weight.shape[1]
        if self._int8:
            tiles = np.empty((tile_count, -(-inputs // _core.GROUP), _core.TILE * _core.GROUP), np.uint8)
            scales = np.empty(len(weight), np.float32)
            self._machine.pack(weight, tiles, scales)
            yield from ((f"{name}.tiles", tiles), (f"{name}.scales", scales))
        else:
            yield f"{name}.tiles", np.ascontiguousarray(weight.reshape(tile_count, _core.TILE, inputs).swapaxes(1, 2))
        if bias is not None:
            yield f"{name}.bias", _pad(bias, _core.TILE)

    def layer(self, layer: str, tensors: Mapping[str, Floats]) -> Tensors:
        """Fuses and packs the tensors of `Architecture.layer_shapes()`."""
        fusions: dict[str, tuple[list[str], Callable[[Sequence[Floats]], Floats]]] = {
            "qkv": (["q", "k", "v"], np.concatenate),
            "out": (["out"], np.concatenate),
            "gate_up": (["gate", "up"], interleave),
            "down": (["down"], np.concatenate),
        }
        yield from ((f"{layer}.{name}", tensor) for name, tensor in tensors.items() if "norm" in name)
        for fused, (parts, join) in fusions.items():
            bias = join([tensors[f"{part}.bias"] for part in parts]) if f"{parts[0]}.bias" in tensors else None
            yield from self.matrix(f"{layer}.{fused}", join([tensors[f"{part}.weight"] for part in parts]), bias)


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
