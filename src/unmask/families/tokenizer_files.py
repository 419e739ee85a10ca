"""A checkpoint's tokenizer files: the tokens that they name, and a tokenizer.json where none was published."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.storage import read_json

FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json"]

_QWEN2_CLASSES = ("Qwen2Tokenizer", "Qwen2TokenizerFast", "DreamTokenizer")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_REMEDY = "download or copy it again"


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "tokenizer.json"

    def find(self, *spellings: str) -> list[int]:
        """The ids of those spellings that are added tokens."""
        return [self._ids[spelling] for spelling in spellings if spelling in self._ids]

    def named(self, role: str) -> list[int]:
        """The token that the tokenizer's config gives a role such as mask_token, if any."""
        token = self._settings.get(role)
        return self.find(str(token.get("content") if isinstance(token, dict) else token))

    def tokenizer_text(self) -> str:
        if not self._path.exists() and self._settings.get("tokenizer_class") in _QWEN2_CLASSES:
            return json.dumps(self._as_qwen2())
        return _read_text(self._path)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return optional_json(self._folder / "tokenizer_config.json")

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self._added}

    @cached_property
    def _added(self) -> list[dict[str, Any]]:
        try:
            if self._path.exists():
                listed = {token["id"]: token for token in read_json(self._path).get("added_tokens", [])}
            else:
                # Where the two spell an id differently, as SDAR's do, transformers goes by the config.
                listed = {at: {"content": t} for t, at in optional_json(self._folder / "added_tokens.json").items()}
                listed |= {int(at): token for at, token in self._settings.get("added_tokens_decoder", {}).items()}
            return [
                _PLAIN_TOKEN | t | {"id": int(at), "content": str(t["content"])} for at, t in sorted(listed.items())
            ]
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UnmaskError(f"The tokenizer in {self._folder} lists its added tokens wrongly; {_REMEDY}.") from error

    def _as_qwen2(self) -> dict[str, Any]:
        """What these classes' Python code does, as the tokenizers library describes it."""
        lines = _read_text(self._folder / "merges.txt").split("\n")
        merges = [line.strip() for line in lines if line.strip() and not line.startswith("#version")]
        # With the added tokens in it, the library keeps their ids even if some are skipped.
        vocabulary = read_json(self._folder / "vocab.json") | self._ids
        # Every token but the bytes is some merge's. Copies that an old transformers saved lack a few.
        if len(merges) < 0.99 * (len(vocabulary) - len(self._ids) - 256):
            raise UnmaskError(f"{self._folder / 'merges.txt'} is cut short; {_REMEDY}.")
        words = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {
            "added_tokens": self._added,
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, as_bytes]},
            "decoder": as_bytes,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        }


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UnmaskError(f"{path} {'cannot be read' if path.exists() else 'is missing'}; {_REMEDY}.") from error
