"""A checkpoint on disk, checked against its family before anything is loaded."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

from unmask.checkpoint import hub
from unmask.checkpoint.config import Config
from unmask.checkpoint.families import read_layout
from unmask.errors import UnmaskError
from unmask.storage import Floats, Table, TensorFile, as_floats, read_json

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")


class Checkpoint:
    """Tensors are asked for by the names of `Architecture.shapes()`."""

    def __init__(self, source: str | Path) -> None:
        self.folder = hub.model_folder(source)
        self.name = self.folder.resolve().name if hub.is_folder(source) else str(source)
        self.config = Config(read_json(self.folder / "config.json"), f"The config of {source}")
        self._layout = read_layout(self.config)
        self.architecture = self._layout.architecture
        self.files = [TensorFile(path) for path in hub.weight_files(self.folder)]
        self._file_of = {stored: file for file in self.files for stored in file}
        self._check_tensors()

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        stored = self._layout.stored_as[name]
        return as_floats(self._file_of[stored].read(stored, start, stop))

    def table(self, name: str) -> Table:
        stored = self._layout.stored_as[name]
        return self._file_of[stored].table(stored)

    @property
    def tied(self) -> bool:
        return self._layout.stored_as["head.weight"] == self._layout.stored_as["embed.weight"]

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart, even fine-tunes of one base, however they are named or sharded.

        It hashes each tensor's shape and first row. Denoisers store it, so it must never change.
        """
        digest = hashlib.sha256()
        for name, shape in sorted(self.architecture.shapes().items()):
            digest.update(f"{name}{list(shape)}".encode())
            digest.update(self.read(name, 0, 1 if len(shape) > 1 else None).tobytes())
        return digest.hexdigest()[:16]

    def optional_json(self, file_name: str) -> dict[str, Any]:
        path = self.folder / file_name
        return read_json(path) if path.exists() else {}

    def _check_tensors(self) -> None:
        remedy = "check that the config and the weights belong together"
        for name, shape in self.architecture.shapes().items():
            stored = self._layout.stored_as[name]
            file = self._file_of.get(stored)
            if file is None:
                raise UnmaskError(f"The weights of {self.name} lack the tensor {stored}; {remedy}.")
            if file.shape(stored) != shape:
                raise UnmaskError(f"The tensor {stored} has the shape {file.shape(stored)}, not {shape}; {remedy}.")
            if file.dtype(stored) not in _FLOAT_TYPES:
                raise UnmaskError(f"The tensor {stored} holds {file.dtype(stored)}; use an unquantised checkpoint.")
        if extra := self._file_of.keys() - self._layout.stored_as.values() - self._layout.unused:
            raise UnmaskError(f"The weights of {self.name} hold an unexpected tensor, {min(extra)}; {remedy}.")
