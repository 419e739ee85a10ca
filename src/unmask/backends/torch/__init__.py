"""The PyTorch backends, for GPUs and for networks that only transformers runs. Their layers also serve training."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING

from unmask.backends.interface import Backend, Denoiser
from unmask.errors import UnmaskError

if TYPE_CHECKING:  # a pass needs only PyTorch and NumPy
    from unmask.backends.multi_token import MultiTokenHead
    from unmask.loading.checkpoint import Checkpoint
    from unmask.loading.dflash import DFlash
    from unmask.loading.multi_token import HeadWeights

PageCount = Callable[[int | None], int]  # from the memory that the model's weights leave free, if it is a GPU's


def open_torch(
    checkpoint: Checkpoint, device: str, weights: str, threads: int, page_count: PageCount, compile: bool = False
) -> Backend:
    """Imports only what the checkpoint needs: transformers takes seconds, and so does the compiler."""
    from unmask.families.diffusion_gemma import CLASS as DIFFUSION_GEMMA
    from unmask.families.dit import CLASS as DIT

    architecture = checkpoint.architecture
    arguments = (checkpoint, device, weights, threads, page_count)
    if compile:
        from unmask.backends.torch.compiled.warm_up import open_compiled

        if backend := open_compiled(*arguments):
            return backend
    if architecture.transformers_class is None:
        from unmask.backends.torch.backend import TorchBackend

        return TorchBackend(*arguments)
    if architecture.transformers_class == DIT:
        from unmask.backends.torch.dit import DiTBackend

        return DiTBackend(*arguments)
    for module, package in [("transformers", "transformers"), *[("PIL", "pillow")] * architecture.takes_images]:
        if importlib.util.find_spec(module) is None:
            raise UnmaskError(f"{checkpoint.name} needs {package}; install it with `pip install {package}`.")
    if architecture.transformers_class == DIFFUSION_GEMMA:
        from unmask.backends.torch.diffusion_gemma import GemmaBackend

        return GemmaBackend(*arguments)
    from unmask.backends.torch.masked_lm import MaskedBackend

    return MaskedBackend(*arguments)


def open_torch_beam(checkpoint: Checkpoint, target: Backend, page_count: PageCount) -> Backend | None:
    """A draft model beside a compiled one. None if it cannot be compiled too."""
    from unmask.backends.torch.compiled.backend import CompiledBackend
    from unmask.backends.torch.compiled.beam import BeamBackend
    from unmask.backends.torch.compiled.warm_up import open_compiled

    assert isinstance(target, CompiledBackend)
    backend = open_compiled(checkpoint, str(target.device), target.weights, target.threads, page_count, BeamBackend)
    return backend if backend and backend.is_compiled else None


def open_torch_head(weights: HeadWeights, backend: Backend) -> MultiTokenHead:
    from unmask.backends.torch.backend import TorchBackend
    from unmask.backends.torch.multi_token import TorchHead

    assert isinstance(backend, TorchBackend)
    return TorchHead(weights, backend)


def open_torch_dflash(dflash: DFlash, backend: Backend) -> Denoiser:
    from unmask.backends.torch.backend import TorchBackend
    from unmask.backends.torch.dflash import TorchDFlash

    if not isinstance(backend, TorchBackend):
        raise UnmaskError(f"{backend.description} cannot run a DFlash denoiser; name none.")
    if backend.is_compiled:
        from unmask.backends.torch.compiled.backend import CompiledBackend
        from unmask.backends.torch.compiled.dflash import open_dflash

        assert isinstance(backend, CompiledBackend)
        return open_dflash(dflash, backend)
    return TorchDFlash(dflash, backend)
