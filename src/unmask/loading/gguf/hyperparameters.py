"""The keys that a GGUF file has under its architecture's name."""

from typing import Annotated, Any

from pydantic import Field

from unmask.families.config import Config
from unmask.families.layout import MAX_LAYERS
from unmask.loading.gguf.file import GgufFile
from unmask.loading.gguf.names import ROPE_FACTORS

_HARMLESS = ("vocab_size", "rope.scaling.finetuned")
_ROTATED_WEIGHTS = "prism."  # keys of files whose activations must be transformed to match


class Hyperparameters:
    """Notes which keys are read, so that none is ignored in silence."""

    def __init__(self, file: GgufFile, metadata: Config, architecture: str) -> None:
        self.file = file
        self.metadata = metadata
        self._prefix = f"{architecture}."
        self._unread = {key for key in metadata.values if key.startswith((self._prefix, _ROTATED_WEIGHTS))}
        self._unread -= {self._prefix + name for name in _HARMLESS}
        self._blocks = metadata.size(self.key("block_count"), most=MAX_LAYERS)
        self.layers = self._blocks - metadata.size(self.key("nextn_predict_layers"), 0, 0, self._blocks - 1)

    def key(self, name: str) -> str:
        self._unread.discard(self._prefix + name)
        return self._prefix + name

    def get(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(self.key(name), default)

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        return self.metadata.size(self.key(name), default, least)

    def number(self, name: str, default: float | None = None) -> float:
        return self.metadata.number(self.key(name), default)

    def per_layer(self, name: str, kind: Any, default: object = None) -> list[Any]:
        """A key that holds one value for all layers, or one for each."""
        each = Annotated[list[kind], Field(min_length=self._blocks, max_length=self._blocks)]
        value = self.metadata.checked(self.key(name), default, kind | each, "one value, or one for each layer")
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def expect(self, name: str, *implemented: object) -> None:
        self.metadata.expect(self.key(name), *implemented)

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors

    def rope_factors(self) -> list[float] | None:
        return self.file.tensors[ROPE_FACTORS].read(0, 1).ravel().tolist() if self.has_tensor(ROPE_FACTORS) else None

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            self.metadata.expect(key, 0)
