"""Picks a backend for the user's options and this machine, and sizes its KV cache."""

import importlib.util
import shutil
from pathlib import Path
from typing import Literal

from unmask import _core, system
from unmask.backends.interface import PAGE, Backend, pages_for
from unmask.backends.native.backend import NativeBackend, chosen_kernels
from unmask.backends.native.denoiser import NativeDenoiser
from unmask.checkpoint import Checkpoint
from unmask.checkpoint.denoiser import DenoiserWeights
from unmask.errors import UnmaskError

BackendName = Literal["auto", "native", "torch"]
WeightType = Literal["int8", "bfloat16", "float32"]

_WEIGHT_TYPES = {"native": ("int8", "float32"), "torch": ("bfloat16", "float32")}
_MOST_CONTEXTS = 64  # as many as the engine runs at once
SPARE_PAGES = 3  # for a draft that reaches past the end of the context


def require_torch(purpose: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UnmaskError(f"{purpose} needs PyTorch; install it with `pip install torch`.")


def open_backend(
    checkpoint: Checkpoint,
    name: BackendName,
    device: str | None,
    weights: WeightType | None,
    threads: int,
    context: int,
) -> Backend:
    if name == "auto":
        on_gpu = device != "cpu" and (device is not None or (weights != "int8" and _has_cuda()))
        name = "torch" if on_gpu or weights == "bfloat16" else "native"
    if weights is not None and weights not in _WEIGHT_TYPES[name]:
        raise UnmaskError(f"The {name} backend has no {weights} weights; use {' or '.join(_WEIGHT_TYPES[name])}.")

    def page_count(memory: int, element_bytes: int) -> int:
        page_bytes = PAGE * checkpoint.architecture.cached_per_token * element_bytes
        return max(SPARE_PAGES + 1, min(memory // page_bytes, _MOST_CONTEXTS * (pages_for(context) + SPARE_PAGES)))

    if name == "torch":
        require_torch("The torch backend")
        from unmask.backends.torch.backend import TorchBackend

        return TorchBackend(checkpoint, device, weights, threads, page_count)
    if device not in (None, "cpu"):
        raise UnmaskError(f"The native backend runs only on the CPU, not on {device}; use the torch backend.")
    pages = page_count(system.memory_bytes() // 4, 4 if weights == "float32" else 2)
    return NativeBackend(checkpoint, weights or "int8", threads, pages)


def attach_denoiser(backend: Backend, checkpoint: Checkpoint, path: Path, threads: int) -> None:
    machine = backend.machine if isinstance(backend, NativeBackend) else _core.Machine(chosen_kernels(), threads)
    backend.denoiser = NativeDenoiser(DenoiserWeights.load(path, checkpoint), checkpoint, machine, backend.page_count)
    system.release_freed_memory()


def _has_cuda() -> bool:
    """Importing PyTorch takes seconds, so it is asked only where a driver is installed."""
    if not (shutil.which("nvidia-smi") and importlib.util.find_spec("torch")):
        return False
    return bool(importlib.import_module("torch").cuda.is_available())
