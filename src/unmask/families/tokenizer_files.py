"""A checkpoint's tokenizer files: the tokens that they name, and a tokenizer.json where none was published."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from unmask.errors import UnmaskError
from unmask.families.small_files import SmallFiles
from unmask.storage import read_json

FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json"]

_QWEN2_CLASSES = ("Qwen2Tokenizer", "Qwen2TokenizerFast", "DreamTokenizer")
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_REMEDY = "download or copy it again"


def byte_level(patterns: Iterable[str], nfc: bool) -> dict[str, Any]:
    """The steps of a tokenizer that splits text at each pattern in turn, then merges its bytes."""
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
    }


class TokenizerFiles:
    def __init__(self, files: SmallFiles) -> None:
        self._files = files

    def find(self, *spellings: str) -> list[int]:
        """The ids of those spellings that are added tokens."""
        return [self._ids[spelling] for spelling in spellings if spelling in self._ids]

    def named(self, role: str) -> list[int]:
        """The token that the tokenizer's config gives a role such as mask_token, if any."""
        token = self._settings.get(role)
        return self.find(str(token.get("content") if isinstance(token, dict) else token))

    def tokenizer_text(self) -> str:
        if not self._files.has("tokenizer.json") and self._settings.get("tokenizer_class") in _QWEN2_CLASSES:
            return json.dumps(self._as_qwen2())
        return self._files.text("tokenizer.json")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._files.json("tokenizer_config.json")

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self._added}

    @cached_property
    def _added(self) -> list[dict[str, Any]]:
        try:
            if self._files.has("tokenizer.json"):
                listed = {token["id"]: token for token in self._files.added_tokens()}
            else:
                # Where the two spell an id differently, as SDAR's do, transformers goes by the config.
                listed = {at: {"content": t} for t, at in self._files.json("added_tokens.json").items()}
                listed |= {int(at): token for at, token in self._settings.get("added_tokens_decoder", {}).items()}
            return [PLAIN_TOKEN | t | {"id": int(at), "content": str(t["content"])} for at, t in sorted(listed.items())]
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"The tokenizer in {self._files.place} lists its added tokens wrongly"
            raise UnmaskError(f"{problem}; {_REMEDY}.") from error

    def _as_qwen2(self) -> dict[str, Any]:
        """What these classes' Python code does, as the tokenizers library describes it."""
        lines = self._files.text("merges.txt").split("\n")
        merges = [line.strip() for line in lines if line.strip() and not line.startswith("#version")]
        # With the added tokens in it, the library keeps their ids even if some are skipped.
        vocabulary = read_json(self._files.place / "vocab.json") | self._ids
        # Every token but the bytes is some merge's. Copies that an old transformers saved lack a few.
        if len(merges) < 0.99 * (len(vocabulary) - len(self._ids) - 256):
            raise UnmaskError(f"{self._files.describe('merges.txt')} is cut short; {_REMEDY}.")
        model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
        return {"added_tokens": self._added, **byte_level([QWEN2_WORDS], nfc=True), "model": model}
