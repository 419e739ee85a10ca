"""Weights that were published only as a pickle. PyTorch's weights-only loader opens it, and runs none of its code."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.loading.tensors import Weights, as_matrix
from unmask.storage import Floats, Table

FILE_NAME = "pytorch_model.bin"


@dataclass
class _File:
    path: Path


class PickledWeights(Weights):
    def __init__(self, path: Path) -> None:
        if importlib.util.find_spec("torch") is None:
            raise UnmaskError(f"{path} needs PyTorch; install it with `pip install torch`.")
        torch = importlib.import_module("torch")
        self.files = [_File(path)]
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # what it raises depends on where the file goes wrong
            raise UnmaskError(f"{path} is damaged, or holds more than tensors; download or copy it again.") from error
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise UnmaskError(f"{path} holds more than a model's tensors; save its state dict alone.")
        self._tensors: dict[str, Any] = {str(name): tensor for name, tensor in tensors.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, stored: str) -> tuple[int, ...]:
        return tuple(self._tensors[stored].shape)

    def read(self, stored: str, start: int, stop: int) -> Floats:
        rows: Floats = self._tensors[stored].detach().reshape(as_matrix(self.shape(stored)))[start:stop].float().numpy()
        return rows.copy()

    def table(self, stored: str) -> Table:
        raise UnmaskError(f"Only the torch backend reads {self.files[0].path}; convert it to safetensors.")

    def unreadable_type(self, stored: str) -> str | None:
        tensor = self._tensors[stored]
        return None if tensor.is_floating_point() and tensor.element_size() > 1 else str(tensor.dtype)
