"""Between the host and the device. Sending does not make the host wait, and receiving does so once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def sent(array: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(array, device).to(device, non_blocking=device.type == "cuda")


def fill(buffer: Tensor, array: NDArray[Any]) -> None:
    """Writes the start of a buffer whose address a graph knows."""
    buffer[: len(array)].copy_(_staged(array, buffer.device), non_blocking=buffer.is_cuda)


def received(tensors: Sequence[Tensor]) -> list[NDArray[np.float32]]:
    """In float32, which holds token ids exactly."""
    if len(tensors) < 2:
        return [tensor.float().cpu().numpy() for tensor in tensors]
    flat = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu().numpy()
    parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=np.int64))
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _staged(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor
