"""A model's checkpoint, checked against its family before its weights are so much as downloaded."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unmask.families import read_layout
from unmask.families.architecture import Architecture
from unmask.families.config import Config
from unmask.families.foreign_keys import refuse_unread
from unmask.families.layout import Layout
from unmask.families.small_files import SmallFiles
from unmask.families.source import ModelFiles
from unmask.families.tokenizer_files import TokenizerFiles
from unmask.loading import hub, pickles
from unmask.loading.download import Needs
from unmask.loading.tensors import StoredTensors, Weights
from unmask.storage import read_json

if TYPE_CHECKING:
    from unmask.loading.gguf.model import GgufModel

Admit = Callable[[Architecture], Needs]

# The fingerprints of models that have a bundled drafter, by a hash of their final norm.
_ORIGINALS = {
    "63e40617963ad8b0": "f8c74c33060fdf95",  # SmolLM2-360M-Instruct
    "2892bc105804c537": "a8e0e355eafbf910",  # SmolLM3-3B
}


class Checkpoint(StoredTensors):
    """Tensors are asked for by the names of `Architecture.shapes()`."""

    def __init__(self, source: str | Path, variant: str | None = None, admit: Admit | None = None) -> None:
        """`admit` may refuse the model, by raising, while that still saves the download."""
        self.gguf = gguf = _open_gguf(source)
        if gguf:
            self.folder = gguf.place.parent
            self.small_files: SmallFiles = gguf
            self.config = gguf.config
        else:
            self.folder = hub.model_folder(source)
            self.small_files = SmallFiles(self.folder)
            self.config = Config(read_json(self.folder / "config.json"), f"The config of {source}")
        name = gguf.name if gguf and hub.is_local(source) else hub.name_of(source)
        self._vocabulary = TokenizerFiles(self.small_files)
        layout = read_layout(ModelFiles(name, self.small_files, self.config, self._vocabulary, variant))
        if not layout.architecture.torch_only:
            refuse_unread(self.config, causal=not layout.architecture.diffusion)
        needs = admit(layout.architecture) if admit else None
        self.variant = layout.variant
        self.draft_model = layout.draft_model
        self.thinks = layout.thinks
        self.template_defaults = layout.template_defaults
        if layout.borrowed_tokenizer and not self.small_files.has("tokenizer.json"):
            borrowed = hub.single_file(layout.borrowed_tokenizer, "tokenizer.json")
            self._vocabulary = TokenizerFiles(SmallFiles(borrowed.parent))
        if gguf:
            super().__init__(name, *gguf.weights(layout))
        else:
            super().__init__(name, layout, self._weights_in_folder(source, layout, needs))

    def _weights_in_folder(self, source: str | Path, layout: Layout, needs: Needs | None) -> Weights | list[Path]:
        if layout.pickled:
            path = hub.single_file(source, "model.safetensors", pickles.FILE_NAME)
            if path.name == pickles.FILE_NAME:
                return pickles.PickledWeights(path)
        return hub.weight_files(source, self.folder, layout.further_files, needs)

    @property
    def quantisation(self) -> str | None:
        """That of a GGUF file, such as Q4_K_M."""
        return self.gguf.quantisation if self.gguf else None

    def repacking_note(self, weights: str) -> str | None:
        """What becomes of a file that has fewer bits than int8, when it runs with these weights."""
        if not self.gguf or self.gguf.bits_per_weight > 8:
            return None
        if weights == "int4":
            return f"{self.quantisation} is rounded a second time, to int4, which costs quality; int8 does not."
        return (
            f"{self.quantisation} is widened to {weights}, so as to lose no more quality, and takes {weights}'s memory."
        )

    @property
    def trained_architecture(self) -> Architecture:
        """With the rotary embedding that it was trained with, however far it has been stretched."""
        return replace(self.architecture, rope=self._layout.architecture.rope)

    def stretch_to(self, context: int) -> None:
        """Has backends that open it from now on reach that context, which is at most the architecture's longest."""
        self.architecture = self.architecture.for_context(context)

    @property
    def tied(self) -> bool:
        return self._layout.locations["head.weight"] == self._layout.locations["embed.weight"]

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart, even fine-tunes of one base, however they are named or sharded.

        It hashes each tensor's shape and first row. Denoisers store it, so it must never change.
        """
        digest = hashlib.sha256()
        hashed = {} if self.architecture.transformers_class else self._layout.locations
        for name, (_, shape, _) in sorted(hashed.items()):
            digest.update(f"{name}{list(shape)}".encode())
            digest.update(self.read(name, 0, 1 if len(shape) > 1 else None).tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def original_fingerprint(self) -> str:
        """Of the model whose drafters fit it: its own, unless it is a GGUF file of one that has a bundled drafter.

        Quantising leaves the norms as they were. So do some fine-tunes, which the drafter can only fit less well.
        """
        if not self.gguf:
            return self.fingerprint
        norm = hashlib.sha256(self.read("norm.weight").tobytes()).hexdigest()[:16]
        return _ORIGINALS.get(norm) or self.fingerprint

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends an answer. No one file can be trusted to list them all."""
        ends: list[object] = [*self._layout.end_tokens, *self._vocabulary.named("eos_token")]
        for config in (self.config.values, self.optional_json("generation_config.json")):
            listed = config.get("eos_token_id")
            ends += listed if isinstance(listed, list) else [listed]
        return frozenset(token for token in ends if type(token) is int and 0 <= token < self.architecture.vocabulary)

    def tokenizer_text(self) -> str:
        """The content of tokenizer.json, which is made up if the checkpoint has only the older files."""
        return self._vocabulary.tokenizer_text()

    def optional_json(self, file_name: str) -> dict[str, Any]:
        return self.small_files.json(file_name)

    @property
    def chat_template(self) -> str | None:
        if self.small_files.has("chat_template.jinja"):
            return self.small_files.text("chat_template.jinja")
        source = self.optional_json("tokenizer_config.json").get("chat_template")
        if isinstance(source, list):
            entries = (entry for entry in source if isinstance(entry, dict))
            source = next((entry.get("template") for entry in entries if entry.get("name") == "default"), None)
        return source if isinstance(source, str) else None


def _open_gguf(source: str | Path) -> "GgufModel | None":
    if not (path := hub.gguf_file(source)):
        return None
    from unmask.loading.gguf.model import GgufModel  # the library takes a while to import

    return GgufModel(path)
