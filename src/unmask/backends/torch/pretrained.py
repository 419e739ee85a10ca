"""Loads a checkpoint into one of transformers' own classes, which is shown nothing but a config and tensors."""

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
import transformers

from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tensors import misshapen_tensor, missing_tensor, unexpected_tensor


def load_pretrained(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, unused: Callable[[str], bool] = lambda _: False
) -> Any:
    """Transformers would fill a missing tensor at random and carry on; here any misfit is refused."""
    name = str(checkpoint.architecture.transformers_class)
    if (kind := getattr(transformers, name, None)) is None:
        raise UnmaskError(f"This version of transformers has no {name}; run `pip install --upgrade transformers`.")
    tensors = {key: value for file in checkpoint.files for key, value in safetensors.torch.load_file(file.path).items()}
    verbosity = transformers.logging.get_verbosity()
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(_without_code(checkpoint.config.values)),
            state_dict=tensors,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # its checks of a config raise all kinds
        reason = " ".join(str(error).split())[:200]
        raise UnmaskError(f"{checkpoint.config.origin} cannot be used ({reason}).") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()

    if report["missing_keys"]:
        raise missing_tensor(checkpoint.name, min(report["missing_keys"]))
    if report["mismatched_keys"]:
        raise misshapen_tensor(*min(report["mismatched_keys"]))
    if extra := [key for key in report["unexpected_keys"] if not unused(key)]:
        raise unexpected_tensor(checkpoint.name, min(extra))
    return model.to(device).requires_grad_(False)


def size_in_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """A config can name kernels for transformers to fetch and run."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.startswith("_") or "implementation" in key or key in ("auto_map", "transformers_weights"))
    }
