"""A GGUF file in the place of a checkpoint's folder."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf

from unmask.families.config import Config
from unmask.families.layout import Layout
from unmask.families.small_files import SmallFiles
from unmask.loading.gguf.configs import read_config
from unmask.loading.gguf.file import GgufFile
from unmask.loading.gguf.names import gguf_layout
from unmask.loading.gguf.tokenizer import GgufVocabulary
from unmask.loading.gguf.weights import GgufWeights

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufModel(SmallFiles):
    def __init__(self, path: Path) -> None:
        self._file = file = GgufFile(path)
        super().__init__(file.path)
        self.name = file.name
        self._metadata = metadata = Config(file.metadata, str(file.path))
        config = read_config(file, metadata)
        self._vocabulary = vocabulary = GgufVocabulary(metadata)
        config |= {"vocab_size": len(vocabulary), "mask_token_id": vocabulary.token_id("mask")}
        self.config = Config(config, str(file.path))

    def has(self, name: str) -> bool:
        return name == "tokenizer.json" or name in self._settings

    def json(self, name: str) -> dict[str, Any]:
        return self._vocabulary.tokenizer() if name == "tokenizer.json" else self._settings.get(name, {})

    def text(self, name: str) -> str:
        return json.dumps(self.json(name), ensure_ascii=False)

    def added_tokens(self) -> list[dict[str, Any]]:
        return self._vocabulary.added_tokens()

    def describe(self, name: str) -> str:
        return f"The vocabulary in {self.place}"

    def weights(self, layout: Layout) -> tuple[Layout, GgufWeights]:
        """The family's layout as it is in this file, and the tensors."""
        blocks = self._file.metadata[f"{self._file.metadata['general.architecture']}.block_count"]
        layout = gguf_layout(layout, self._file.tensors, blocks)
        return layout, GgufWeights(self._file, layout)

    @property
    def quantisation(self) -> str:
        """The name of the file's mixture of types, or else of its commonest type."""
        for kind in gguf.LlamaFileType:
            if kind == self._metadata.get("general.file_type") and kind != gguf.LlamaFileType.GUESSED:
                return kind.name.partition("_")[2]
        kinds = [tensor.kind for tensor in self._file.tensors.values() if len(tensor.shape) > 1]
        return max(kinds, key=kinds.count).name

    @property
    def bits_per_weight(self) -> float:
        tensors = self._file.tensors.values()
        return 8 * sum(math.prod(t.stored_shape) for t in tensors) / sum(math.prod(t.shape) for t in tensors)

    @cached_property
    def _settings(self) -> dict[str, dict[str, Any]]:
        sampling = {usual: self._metadata.get(f"general.sampling.{key}") for usual, key in _SAMPLING.items()}
        return {
            "tokenizer_config.json": self._vocabulary.settings(),
            "generation_config.json": sampling | {"eos_token_id": self._vocabulary.end_tokens()},
        }
