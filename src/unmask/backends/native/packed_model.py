"""A model's packed weights: made once, a layer or an expert at a time, then only mapped from a cache file."""

import contextlib
import hashlib
import json
from collections.abc import Callable

import numpy as np
from rich.console import Console
from rich.progress import track

from unmask import _core, system
from unmask.backends.native.balance import Balancer
from unmask.backends.native.packing import Packed, Packer
from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tensors import StoredTensors
from unmask.storage import Floats, TensorFile, Tensors, sole_writer, write_tensors

FORMAT_VERSION = "1"  # a file of any other version is packed again
_HEAD_ROWS_AT_ONCE = 4096


def packed_model(checkpoint: Checkpoint, machine: _core.Machine, weights: str) -> Packed:
    identity: list[object] = [checkpoint.config.values, checkpoint.fingerprint]
    if adapter := checkpoint.architecture.adapter:
        identity.append(adapter.scale)  # it comes from a config of its own, and is folded into the weights
    return cached(checkpoint, identity, weights, _pack(checkpoint, machine, weights))


def packed_bytes(architecture: Architecture, weights: str) -> int:
    """To within the norms, scales and padding."""
    if weights == "float32":
        return 4 * architecture.weight_count
    head = architecture.vocabulary * architecture.hidden
    return head + (architecture.weight_count - head) * _core.GROUP_BYTES[weights] // (_core.TILE * _core.GROUP)


def cached(source: StoredTensors, identity: list[object], weights: str, tensors: Tensors) -> Packed:
    """What was packed from `source`. `tensors` are drawn on only if its files, or `identity`, have changed since."""
    place = hashlib.sha256(bytes(source.files[-1].path.parent.resolve())).hexdigest()[:16]
    path = system.home() / "packed" / f"{place}-{weights}.safetensors"
    sources = [(file.path.name, (stat := file.path.stat()).st_size, stat.st_mtime_ns) for file in source.files]
    stamp = hashlib.sha256(json.dumps([sources, *identity]).encode())
    metadata = {"format": "unmask-packed", "version": FORMAT_VERSION, "source": stamp.hexdigest()}

    def mapped() -> Packed | None:
        with contextlib.suppress(UnmaskError):
            if (file := TensorFile(path)).metadata == metadata:
                return {name: file.view(name) for name in file}
        return None

    if packed := mapped():
        return packed
    with sole_writer(path):
        try:
            if not mapped():  # by whoever was waited for
                write_tensors(path, tensors, metadata, header_bytes=4096 * (len(source.architecture.shapes()) // 8 + 2))
        except UnmaskError:
            if not mapped():  # without locks another process can finish first, and Windows then keeps its file
                raise
        packed = mapped()
    system.release_freed_memory()
    if not packed:
        raise UnmaskError(f"{path} changed while it was being packed; start again.")
    return packed


def pack_layers(
    shape: Architecture, read: Callable[[str], Floats], packer: Packer, balancer: Balancer | None
) -> Tensors:
    def unrouted(index: int) -> Tensors:
        names = (name for name in shape.layer_shapes(index) if not name.startswith("experts."))
        tensors = {name: read(f"layers.{index}.{name}") for name in names}
        if shape.adapter:
            tensors["adapter_out.weight"] *= shape.adapter.scale
        if balancer:
            balancer.layer(shape.specs[index], tensors)
        return packer.layer(f"layers.{index}", tensors)

    def expert(owner: str) -> Tensors:
        tensors = {name: read(f"{owner}.{name}") for name in ("gate.weight", "up.weight", "down.weight")}
        if balancer:
            balancer.mlp(tensors)
        return packer.mlp(owner, tensors)

    console = Console(stderr=True)
    for index in track(
        range(shape.layers), "Packing weights (once)", console=console, transient=True, disable=not console.is_terminal
    ):
        yield from unrouted(index)
        experts = shape.specs[index].experts
        for number in range(experts.count if experts else 0):
            yield from expert(f"layers.{index}.experts.{number}")


def _pack(checkpoint: Checkpoint, machine: _core.Machine, weights: str) -> Tensors:
    shape, packer = checkpoint.architecture, Packer(machine, weights)
    balancer = None if weights == "float32" else Balancer(shape, checkpoint.table("embed.weight"), machine)
    yield from pack_layers(shape, checkpoint.read, packer, balancer)

    # The head is the largest tensor by far, so it is never held whole in float32.
    gains, first_rows = checkpoint.read("norm.weight"), checkpoint.read("head.weight", 0, _HEAD_ROWS_AT_ONCE)
    scales = balancer.head_scales(gains, first_rows) if balancer else np.ones_like(gains)
    yield "norm.weight", gains / scales
    pieces = [
        dict(packer.finer().matrix("head", checkpoint.read("head.weight", start, start + _HEAD_ROWS_AT_ONCE) * scales))
        for start in range(0, shape.vocabulary, _HEAD_ROWS_AT_ONCE)
    ]
    yield from ((name, np.concatenate([piece[name] for piece in pieces])) for name in pieces[0])
