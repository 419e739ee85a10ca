"""Picks a backend for the user's options and this machine, and sizes its KV cache."""

import contextlib
import importlib.util
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

from unmask import _core, system
from unmask.backends.interface import PAGE, Backend, Denoiser, pages_for
from unmask.backends.memory import Footprint, fitting
from unmask.backends.multi_token import MultiTokenHead
from unmask.backends.native.backend import NativeBackend, chosen_kernels
from unmask.backends.native.denoiser import NativeDenoiser
from unmask.backends.native.dflash import NativeDFlash
from unmask.backends.native.multi_token import NativeHead
from unmask.backends.native.packed_model import packed_bytes
from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import DenoiserWeights
from unmask.loading.dflash import DFlash, is_dflash
from unmask.loading.download import Needs
from unmask.loading.multi_token import HeadWeights
from unmask.progress import gigabytes

BackendName = Literal["auto", "native", "torch"]
WeightType = Literal["int8", "int4", "bfloat16", "float32"]

_WEIGHT_TYPES = {"native": ("float32", "int8", "int4"), "torch": ("float32", "bfloat16")}
_MAX_CONTEXTS = 64  # as many as the engine runs at once
_FIRST_WITH_BFLOAT16 = 8  # CUDA's compute capability. Older GPUs emulate it, slowly
SPARE_PAGES = 3  # for a draft that reaches past the end of the context


def require_torch(purpose: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UnmaskError(f"{purpose} needs PyTorch; install it with `pip install torch`.")


class _Plan(NamedTuple):
    device: str | None  # None for the native backend
    memory: int
    footprint: Footprint
    remark: str = ""  # if the GPU was given up


def admit(
    architecture: Architecture, name: BackendName, device: str | None, weights: WeightType | None, compile: bool = False
) -> Needs:
    """Refuses, from its config alone, a model that these options cannot run on this machine."""
    plan = _plan(architecture, _for_compiling(name, compile), device, weights, None)
    packed = 0 if plan.device else packed_bytes(architecture, plan.footprint.weights)
    return Needs(plan.footprint.needs(), packed, on_gpu=plan.device not in (None, "cpu"))


def open_backend(
    checkpoint: Checkpoint,
    name: BackendName,
    device: str | None,
    weights: WeightType | None,
    threads: int,
    context: int | None,
    denoiser: Path | None = None,
    reserved: int = 0,
    cache_share: float = 1.0,
    machine: _core.Machine | None = None,
    compile: bool = False,
) -> Backend:
    """Leaves `reserved` bytes of memory, and room for a DFlash denoiser. Our own are too small to count."""
    dflash = DFlash(denoiser, checkpoint) if denoiser and is_dflash(denoiser) else None
    device, memory, footprint, remark = _plan(
        checkpoint.architecture, _for_compiling(name, compile), device, weights, dflash
    )
    asked_slots = (pages_for(context) + SPARE_PAGES) * PAGE if context else 0

    def page_count(free_on_gpu: int | None) -> int:
        if free_on_gpu is None:
            room = footprint.cache_bytes(memory - reserved, asked_slots, cache_share)
        else:
            free = free_on_gpu - footprint.denoiser
            room = max(free // 2, min(asked_slots * footprint.per_token, free - footprint.fixed // 8))
        return _page_count(room, footprint, context or checkpoint.architecture.context)

    if device:
        from unmask.backends.torch import open_torch

        return open_torch(checkpoint, device, footprint.weights, threads, page_count, compile)

    backend = NativeBackend(checkpoint, footprint.weights, threads, page_count(None), machine)
    backend.description += remark
    if weights is None and footprint.weights == "int4":
        backend.description += f", as int8 would not fit well in {gigabytes(memory)}"
    return backend


def open_draft_backend(
    checkpoint: Checkpoint, weights: str, target: Backend, cache_bytes: int, context: int
) -> Backend:
    """On the CPU, unless the model is compiled: small eager passes would leave a GPU waiting for the host."""
    if getattr(target, "is_compiled", False):
        from unmask.backends.torch import open_torch_beam

        on_device = Footprint.of(checkpoint.architecture, target.weights, native=False, dflash=None)

        def pages(free_on_gpu: int | None) -> int:
            return _page_count(cache_bytes if free_on_gpu is None else free_on_gpu // 4, on_device, context)

        if backend := open_torch_beam(checkpoint, target, pages):
            return backend
    footprint = Footprint.of(checkpoint.architecture, weights, native=True, dflash=None)
    page_count = _page_count(cache_bytes, footprint, context)
    return NativeBackend(checkpoint, weights, target.threads, page_count, _machine_beside(target))


def open_denoiser(path: Path, checkpoint: Checkpoint, backend: Backend) -> Denoiser:
    if not is_dflash(path):
        weights = DenoiserWeights.load(path, checkpoint)
        denoiser = NativeDenoiser(weights, checkpoint, _machine_beside(backend), backend.page_count)
        system.release_freed_memory()
        return denoiser
    # DFlash borrows the model's embedding and head, so it runs where they are.
    if isinstance(backend, NativeBackend):
        return NativeDFlash(DFlash(path, checkpoint), backend)
    from unmask.backends.torch import open_torch_dflash

    return open_torch_dflash(DFlash(path, checkpoint), backend)


def open_head(weights: HeadWeights, backend: Backend) -> MultiTokenHead:
    """It borrows the model's embedding, so it runs where that is."""
    if isinstance(backend, NativeBackend):
        return NativeHead(weights, backend)
    from unmask.backends.torch import open_torch_head

    return open_torch_head(weights, backend)


def _machine_beside(backend: Backend) -> _core.Machine:
    return backend.machine if isinstance(backend, NativeBackend) else _core.Machine(chosen_kernels(), backend.threads)


def _page_count(cache_bytes: int, footprint: Footprint, context: int) -> int:
    most = _MAX_CONTEXTS * (pages_for(context) + SPARE_PAGES)
    return max(SPARE_PAGES + 1, min(cache_bytes // (PAGE * footprint.per_token), most))


def _for_compiling(name: BackendName, compile: bool) -> BackendName:
    if compile and name == "native":
        raise UnmaskError("Compiling is for the torch backend; leave out either it or the choice of backend.")
    return "torch" if compile else name


def _backend_name(architecture: Architecture, name: BackendName, device: str | None, weights: str | None) -> str:
    torch_only = architecture.torch_only
    if name == "auto":
        on_gpu = device != "cpu" and (device is not None or (weights not in ("int8", "int4") and _has_cuda()))
        name = "torch" if torch_only or on_gpu or weights == "bfloat16" else "native"
    if name == "native" and torch_only:
        raise UnmaskError(f"The native backend cannot run a {architecture.transformers_class}; use the torch backend.")
    if weights is not None and weights not in _WEIGHT_TYPES[name]:
        raise UnmaskError(f"The {name} backend has no {weights} weights; use {' or '.join(_WEIGHT_TYPES[name])}.")
    if name == "torch":
        require_torch("This model" if torch_only else "The torch backend")
    elif device not in (None, "cpu"):
        raise UnmaskError(f"The native backend runs only on the CPU, not on {device}; use the torch backend.")
    return name


def _plan(
    architecture: Architecture, name: BackendName, device: str | None, weights: str | None, dflash: DFlash | None
) -> _Plan:
    if _backend_name(architecture, name, device, weights) == "native":
        return _native_plan(architecture, weights, dflash)
    try:
        return _torch_plan(architecture, device, weights, dflash)
    except UnmaskError:
        if name != "auto" or device or weights or architecture.torch_only:
            raise
    # Nobody asked for the GPU, and quantised weights in the machine's own memory may well fit.
    return _native_plan(architecture, None, dflash)._replace(remark=", as it does not fit the GPU")


def _native_plan(architecture: Architecture, weights: str | None, dflash: DFlash | None) -> _Plan:
    memory = system.memory_bytes()
    choices = [Footprint.of(architecture, kind, native=True, dflash=dflash) for kind in (weights or "int8", "int4")]
    return _Plan(None, memory, fitting(choices, weights, memory, system.memory_holder()))


def _torch_plan(architecture: Architecture, device: str | None, weights: str | None, dflash: DFlash | None) -> _Plan:
    memory = system.memory_bytes()
    place = system.memory_holder()
    cuda = importlib.import_module("torch").cuda
    device = device or ("cuda" if cuda.is_available() else "cpu")
    usual = "float32" if device.startswith("cpu") else "bfloat16"
    if device.startswith("cuda"):
        with contextlib.suppress(AssertionError, RuntimeError):  # the backend says what is wrong with a device
            gpu = cuda.get_device_properties(device)
            memory = gpu.total_memory
            place = "the GPU"
            if gpu.major < _FIRST_WITH_BFLOAT16:
                usual = "float32"
    choices = [Footprint.of(architecture, kind, native=False, dflash=dflash) for kind in _WEIGHT_TYPES["torch"]]
    return _Plan(device, memory, fitting(choices, weights or usual, memory, place))


def _has_cuda() -> bool:
    """Importing PyTorch takes seconds, so it is asked only where a driver is installed."""
    if not (shutil.which("nvidia-smi") and importlib.util.find_spec("torch")):
        return False
    return bool(importlib.import_module("torch").cuda.is_available())
