"""Packs a model a layer or an expert at a time, so that little of it is ever in memory as floats."""

import math
from collections.abc import Callable

import numpy as np

from unmask import _core
from unmask.backends.native.balance import Balancer
from unmask.backends.native.inputs import input_weight_count, pack_inputs
from unmask.backends.native.packed_cache import cached
from unmask.backends.native.packing import MIXER_INPUTS, Packed, Packer
from unmask.families.architecture import Architecture
from unmask.loading.checkpoint import Checkpoint
from unmask.storage import Floats, Tensors

_HEAD_ROWS_AT_ONCE = 4096
_MAX_FINE_SHARE = 0.1  # of a layer's weights


def packed_model(checkpoint: Checkpoint, machine: _core.Machine, weights: str) -> Packed:
    identity: list[object] = [checkpoint.config.values, checkpoint.fingerprint]
    if adapter := checkpoint.architecture.adapter:
        identity.append(adapter.scale)  # it comes from a config of its own, and is folded into the weights
    sizes = _part_bytes(checkpoint.architecture, weights)
    return cached(checkpoint, identity, weights, sizes, lambda *where: _pack(checkpoint, machine, weights, *where))


def packed_bytes(architecture: Architecture, weights: str) -> int:
    """To within the norms, scales and padding."""
    return sum(_part_bytes(architecture, weights))


def pack_layer(
    shape: Architecture, index: int, read: Callable[[str], Floats], packer: Packer, balancer: Balancer | None
) -> Tensors:
    spec = shape.specs[index]
    unrouted = (name for name in shape.layer_shapes(index) if not name.startswith("experts."))
    tensors = {name: read(f"layers.{index}.{name}") for name in unrouted}
    if shape.adapter:
        tensors["adapter_out.weight"] *= shape.adapter.scale
    if balancer:
        balancer.layer(spec, tensors)
    yield from packer.layer(f"layers.{index}", tensors, fine_inputs=_fine_weight_count(shape, index) > 0)

    for number in range(spec.experts.count if spec.experts else 0):
        owner = f"layers.{index}.experts.{number}"
        tensors = {name: read(f"{owner}.{name}") for name in ("gate.weight", "up.weight", "down.weight")}
        if balancer:
            balancer.mlp(tensors)
        yield from packer.mlp(owner, tensors)


def _part_bytes(architecture: Architecture, weights: str) -> list[int]:
    """Each layer's, then that of the head and the inputs."""
    head = architecture.vocabulary * architecture.hidden + input_weight_count(architecture)
    layers = [architecture.layer_weight_count(spec) for spec in architecture.specs]
    if weights == "float32":
        return [4 * count for count in (*layers, head)]
    width = _core.GROUP_BYTES[weights] / (_core.TILE * _core.GROUP)
    fine = (_fine_weight_count(architecture, index) for index in range(architecture.layers))
    return [*(own + int((count - own) * width) for count, own in zip(layers, fine, strict=True)), head]


def _fine_weight_count(shape: Architecture, index: int) -> int:
    """Four bits harm queries, keys and values most. Where those are a small part of a layer, they keep eight."""
    spec = shape.specs[index]
    if spec.experts:  # a pass reads few of them, so the rest is never a small part of it
        return 0
    shapes = shape.layer_shapes(index)
    count = sum(math.prod(shapes.get(f"{module}.weight", (0,))) for module in MIXER_INPUTS)
    return count if count <= _MAX_FINE_SHARE * shape.layer_weight_count(spec) else 0


def _pack(checkpoint: Checkpoint, machine: _core.Machine, weights: str, parts: range, earlier: Packed) -> Tensors:
    shape = checkpoint.trained_architecture
    packer = Packer(machine, weights)
    balancer = None if weights == "float32" else Balancer(shape, checkpoint.table("embed.weight"), machine)
    if balancer and parts.start:
        balancer.states[:] = earlier[f"probe.{parts.start}"]
    for index in parts:
        if index == shape.layers:
            yield from pack_inputs(checkpoint, packer.finer())
            yield from _pack_head(checkpoint, packer, balancer)
            return
        yield from pack_layer(shape, index, checkpoint.read, packer, balancer)
    if balancer:
        yield f"probe.{parts.stop}", balancer.states


def _pack_head(checkpoint: Checkpoint, packer: Packer, balancer: Balancer | None) -> Tensors:
    """The head is the largest tensor by far, so it is never held whole in float32."""

    def rows_from(start: int) -> Floats:
        return checkpoint.read("head.weight", start, start + _HEAD_ROWS_AT_ONCE)

    gains = checkpoint.read("norm.weight")
    scales = balancer.head_scales(gains, rows_from(0)) if balancer else np.ones_like(gains)
    yield "norm.weight", gains / scales
    starts = range(0, checkpoint.architecture.vocabulary, _HEAD_ROWS_AT_ONCE)
    pieces = [dict(packer.finer().matrix("head", rows_from(start) * scales)) for start in starts]
    yield from ((name, np.concatenate([piece[name] for piece in pieces])) for name in pieces[0])
