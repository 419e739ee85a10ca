"""A model's packed weights: made once, a layer at a time, then only mapped from a cache file."""

import contextlib
import hashlib
import json

import numpy as np
from rich.console import Console
from rich.progress import track

from unmask import _core, system
from unmask.backends.native.balance import Balancer
from unmask.backends.native.packing import Packed, Packer
from unmask.checkpoint import Checkpoint
from unmask.errors import UnmaskError
from unmask.storage import TensorFile, Tensors, write_tensors

FORMAT_VERSION = "1"  # a file of any other version is packed again
_HEAD_ROWS_AT_ONCE = 4096


def packed_model(checkpoint: Checkpoint, machine: _core.Machine, weights: str) -> Packed:
    place = hashlib.sha256(bytes(checkpoint.folder.resolve())).hexdigest()[:16]
    path = system.home() / "packed" / f"{place}-{weights}.safetensors"
    sources = [(file.path.name, (stat := file.path.stat()).st_size, stat.st_mtime_ns) for file in checkpoint.files]
    stamp = hashlib.sha256(json.dumps([sources, checkpoint.config.values, checkpoint.fingerprint]).encode())
    metadata = {"format": "unmask-packed", "version": FORMAT_VERSION, "source": stamp.hexdigest()}

    def mapped() -> Packed | None:
        with contextlib.suppress(UnmaskError):
            if (file := TensorFile(path)).metadata == metadata:
                return {name: file.view(name) for name in file}
        return None

    if packed := mapped():
        return packed
    header_bytes = 4096 * (checkpoint.architecture.layers + 1)
    write_tensors(path, _pack(checkpoint, machine, weights), metadata, header_bytes)
    system.release_freed_memory()
    if packed := mapped():
        return packed
    raise UnmaskError(f"{path} changed while it was being packed; start again.")


def _pack(checkpoint: Checkpoint, machine: _core.Machine, weights: str) -> Tensors:
    architecture, packer, console = checkpoint.architecture, Packer(machine, weights), Console(stderr=True)
    balancer = Balancer(checkpoint, machine) if weights == "int8" else None
    layers = [f"layers.{index}" for index in range(architecture.layers)]
    for layer in track(
        layers, "Packing weights (once)", console=console, transient=True, disable=not console.is_terminal
    ):
        tensors = {name: checkpoint.read(f"{layer}.{name}") for name in architecture.layer_shapes()}
        if balancer:
            balancer.layer(tensors)
        yield from packer.layer(layer, tensors)

    # The head is the largest tensor by far, so it is never held whole in float32.
    gains, first_rows = checkpoint.read("norm.weight"), checkpoint.read("head.weight", 0, _HEAD_ROWS_AT_ONCE)
    scales = balancer.head_scales(gains, first_rows) if balancer else np.ones_like(gains)
    yield "norm.weight", gains / scales
    pieces = [
        dict(packer.matrix("head", checkpoint.read("head.weight", start, start + _HEAD_ROWS_AT_ONCE) * scales))
        for start in range(0, architecture.vocabulary, _HEAD_ROWS_AT_ONCE)
    ]
    yield from ((name, np.concatenate([piece[name] for piece in pieces])) for name in pieces[0])
