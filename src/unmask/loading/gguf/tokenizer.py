"""A GGUF file's vocabulary, as the tokenizer files that it was made from."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from gguf import TokenType

from unmask.errors import UnmaskError
from unmask.families.config import Config
from unmask.families.tokenizer_files import PLAIN_TOKEN, QWEN2_WORDS, byte_level
from unmask.loading.gguf.file import Strings

Json = dict[str, Any]

_SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
# A file has room for three end tokens and mostly names one, so llama.cpp knows the others by their spelling.
_ENDS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "</s>"),
    *("<eos>", "<turn|>", "<|tool_response>"),
)


class _Splitting(NamedTuple):
    """What a file leaves out of a byte-level tokenizer, and only names."""

    patterns: tuple[str, ...]
    nfc: bool = False
    whole_words: bool = False  # a word that is a token stays one, whatever the merges would make of it
    bos: bool = False  # unless the file says


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN35 = QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_BAILING = QWEN2_WORDS.replace(r"\s*[\r\n]+", r"\s*[\r\n]")
_UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting((_LLAMA3,), whole_words=True, bos=True)),
    "smaug-bpe": _Splitting((_LLAMA3,), whole_words=True),  # SmolLM3
    "dbrx": _Splitting((_LLAMA3,)),  # Phi-4
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((QWEN2_WORDS,), nfc=True)),
    "qwen35": _Splitting((_QWEN35,), nfc=True),
    **dict.fromkeys(("bailingmoe", "bailingmoe2", "llada-moe"), _Splitting((_BAILING,), nfc=True)),  # LLaDA
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_TEKKEN,), whole_words=True, bos=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    "gpt-2": _Splitting((_GPT2,)),
    "deepseek-coder": _Splitting(_DEEPSEEK_CODER),
}


class GgufVocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._kind = metadata.checked("tokenizer.ggml.model", None, str, "the name of a kind of tokenizer")
        metadata.expect("tokenizer.ggml.model", "gpt2", "llama", "gemma4")
        metadata.expect("tokenizer.ggml.remove_extra_whitespaces", False)
        metadata.expect("tokenizer.ggml.precompiled_charsmap", None, [])
        self._splitting = self._named_splitting() if self._kind == "gpt2" else _Splitting((), bos=True)
        self._tokens = self._strings("tokens")
        self._types = self._per_token("token_type", int)

    def __len__(self) -> int:
        return len(self._tokens)

    def token_id(self, role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        if self._metadata.get(key) in (None, -1, 0xFFFFFFFF):
            return None
        return self._metadata.size(key, least=0, most=len(self) - 1)

    def end_tokens(self) -> list[int]:
        named = (self.token_id(role) for role in ("eos", "eot", "eom"))
        spelt = (at for at, token in self._added.items() if token in _ENDS)
        return sorted({at for at in (*named, *spelt) if at is not None})

    def settings(self) -> Json:
        """tokenizer_config.json."""
        tokens = list(self._tokens)
        named = {f"{role}_token": tokens[at] for role, key in _ROLES.items() if (at := self.token_id(key)) is not None}
        template = self._metadata.checked("tokenizer.chat_template", None, str | None, "text")
        # llama.cpp writes the first token itself, so some publishers take it out of the template.
        bos = named.get("bos_token")
        if template and bos and self._adds("bos") and "bos_token" not in template and bos not in template:
            template = "{{ bos_token }}" + template
        return {**named, "chat_template": template}

    def added_tokens(self) -> list[Json]:
        # The converter turns some of Gemma's control tokens into ordinary ones, for llama.cpp's own parser.
        ordinary = () if self._kind == "gemma4" else (TokenType.USER_DEFINED,)
        return [
            PLAIN_TOKEN | {"id": at, "content": token, "special": self._types[at] not in ordinary}
            for at, token in self._added.items()
        ]

    def tokenizer(self) -> Json:
        """tokenizer.json."""
        ids = {token: at for at, token in enumerate(self._tokens) if self._types[at] != TokenType.UNUSED}
        merges = self._merges_by_score(ids) if self._kind == "llama" else list(self._listed_merges())
        model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": self._splitting.whole_words}
        if self._kind == "gpt2":
            nfc = self._metadata.get("tokenizer.ggml.normalizer.nfc", self._splitting.nfc)
            steps = byte_level(self._splitting.patterns, nfc)
        else:
            steps = self._sentencepiece_steps()
            unknown = next((token for at, token in self._added.items() if self._types[at] == TokenType.UNKNOWN), None)
            model |= {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True}
        return {"added_tokens": self.added_tokens(), **steps, "post_processor": self._surrounding(), "model": model}

    @cached_property
    def _added(self) -> dict[int, str]:
        return {at: token for at, token in enumerate(self._tokens) if self._types[at] in _ADDED and token}

    def _named_splitting(self) -> _Splitting:
        name = str(self._metadata.get("tokenizer.ggml.pre", "default"))
        if name not in _SPLITTINGS:
            problem = "no pre-tokenizer" if name == "default" else f"a pre-tokenizer that unmask lacks, {name!r:.80}"
            raise UnmaskError(f"{self._metadata.origin} names {problem}; use the model's original checkpoint.")
        self._metadata.expect("tokenizer.ggml.add_space_prefix", False)
        return _SPLITTINGS[name]

    def _sentencepiece_steps(self) -> Json:
        prefixed = self._metadata.get("tokenizer.ggml.add_space_prefix", self._kind == "llama")
        decoders: list[Json] = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if prefixed:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        steps = {"decoder": {"type": "Sequence", "decoders": decoders}}
        # Llama 2 puts a space after each control token too. Mistral's templates write their own.
        if prefixed and "[INST]" in self._added.values():
            first = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
            return steps | {"pre_tokenizer": first}
        prefix = [{"type": "Prepend", "prepend": _SPACE}] if prefixed else []
        return steps | {"normalizer": {"type": "Sequence", "normalizers": [*prefix, _replace(" ", _SPACE)]}}

    def _listed_merges(self) -> Iterator[tuple[str, str]]:
        if not self._metadata.get("tokenizer.ggml.merges") and len(self) - len(self._added) <= 256:
            return  # a token for each byte
        for merge in self._strings("merges"):
            left, _, right = merge.partition(" ")
            yield left, right

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the token with the highest score."""
        scores = self._per_token("scores", float)
        pieces = {token: at for token, at in ids.items() if self._types[at] == TokenType.NORMAL}
        ranked = sorted(pieces, key=lambda token: (-scores[pieces[token]], pieces[token]))
        pairs = ((token[:cut], token[cut:]) for token in ranked for cut in range(1, min(len(token), 256)))
        return [(left, right) for left, right in pairs if left in pieces and right in pieces]

    def _surrounding(self) -> Json:
        """The tokens that go around a raw prompt."""
        around = {role: at for role in ("bos", "eos") if self._adds(role) and (at := self.token_id(role)) is not None}
        parts = [
            {"Sequence" if part == "A" else "SpecialToken": {"id": part, "type_id": 0}}
            for part in ("bos", "A", "eos")
            if part == "A" or part in around
        ]
        tokens = {role: {"id": role, "ids": [at], "tokens": [role]} for role, at in around.items()}
        return {"type": "TemplateProcessing", "single": parts, "pair": parts, "special_tokens": tokens}

    def _adds(self, role: str) -> bool:
        return bool(self._metadata.get(f"tokenizer.ggml.add_{role}_token", role == "bos" and self._splitting.bos))

    def _strings(self, name: str) -> Strings:
        if not isinstance(strings := self._metadata.get(f"tokenizer.ggml.{name}"), Strings):
            raise self._metadata.wrong(f"tokenizer.ggml.{name}", "a list of strings")
        return strings

    def _per_token(self, name: str, kind: Any) -> list[Any]:
        key = f"tokenizer.ggml.{name}"
        if len(values := self._metadata.checked(key, None, list[kind], "a number for each token")) != len(self):
            raise self._metadata.wrong(key, "a number for each token")
        return values


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
