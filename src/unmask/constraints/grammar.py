"""Grammars, compiled and matched by llguidance."""

import functools
import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from unmask.backends.interface import LogitsRequest
from unmask.cancellation import check_cancelled
from unmask.decoding.constraint import FINISHED, Constraint
from unmask.errors import RequestError, UnmaskError
from unmask.loading.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2 << 20

_LIMITS = LLParserLimits(
    verbose_errors=False, max_items_in_row=20_000, step_max_items=200_000, step_lexer_fuel=1_000_000
)
_MARKUP = re.compile(r"</?(?!think>)[a-z][a-z0-9]{0,9}>")
_AGAINST = -100.0


class Vocabulary:
    """The bytes of each token. Indexing them takes a moment and some memory, so it waits for the first need."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None

    @property
    def trie(self) -> LLTokenizer:
        with self._lock:
            if self._trie is None:
                try:
                    ends = sorted(self.tokenizer.end_tokens) or None
                    self._trie = LLTokenizer(_with_markup_as_text(self.tokenizer), self.size, ends)
                except ValueError as error:
                    message = f"This model's tokenizer cannot be read as bytes ({error}); ask for plain text."
                    raise RequestError(message) from None
            return self._trie

    def bytes_of(self, token: int) -> bytes:
        return self.trie.decode_bytes([token])

    @functools.cached_property
    def braces(self) -> "Braces | None":
        spelt = {self.bytes_of(token): token for token in range(self.size)}
        bare = {spelt[own]: spelt[own + b'"'] for own in (b"{", b" {") if own in spelt and own + b'"' in spelt}
        return Braces(bare, spelt[b"}"]) if bare and b"}" in spelt else None


@dataclass(frozen=True)
class Braces:
    """A model writes a bare `{` when a new line is to follow. Denied that, it loses its way; `{"` it knows.

    So where an object opens it is led to the other spelling of the same text.
    """

    with_quote: Mapping[int, int]  # for each bare token
    closing: int

    def bias(self, allowed: NDArray[np.bool_]) -> dict[int, float] | None:
        if allowed[self.closing]:  # within a string, or prose
            return None
        return {bare: _AGAINST for bare, other in self.with_quote.items() if allowed[other]} or None


class Grammar:
    """A grammar that has compiled. llguidance bounds that work, and does it without the GIL."""

    def __init__(self, vocabulary: Vocabulary, source: str, param: str, *, holds_json: bool = False) -> None:
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{param} makes a grammar of over {MAX_GRAMMAR_CHARACTERS >> 20} MB; shorten it.", param)
        self._vocabulary = vocabulary
        self._braces = vocabulary.braces if holds_json else None
        self._matcher = _compiled(vocabulary.trie, source, param)

    def constraint(self, end_tokens: Collection[int]) -> Constraint:
        return _Parsed(self._vocabulary, end_tokens, self._matcher, None, self._braces)


def follows(source: str, text: str, param: str) -> bool:
    """Whether the whole of `text` is in the grammar, whatever the model."""
    matcher = _compiled(_bytewise(), source, param)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


class _Parsed(Constraint):
    """Most drafted tokens never get a row, so the work waits for the first question.

    Each constraint copies its parent's matcher. Rolling a single one back would be cheaper, but llguidance then
    sometimes gives the mask that it cached for another branch.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        end_tokens: Collection[int],
        before: LLMatcher,
        token: int | None,
        braces: Braces | None,
    ) -> None:
        super().__init__(end_tokens)
        self._vocabulary = vocabulary
        self._before = before
        self._token = token
        self._braces = braces
        self._next = WeakValueDictionary[int, Constraint]()  # so that settling a drafted token finds its mask made

    def allows(self, token: int) -> bool:
        return bool(self._mask[token])

    def after(self, token: int) -> Constraint:
        if token in self.end_tokens:
            return FINISHED
        following = _Parsed(self._vocabulary, self.end_tokens, self._matcher, token, self._braces)
        return self._next.setdefault(token, following)

    def forced(self) -> int | None:
        return self._only

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        return wanted._replace(allowed=self._mask, bias=self._braces.bias(self._mask) if self._braces else None)

    @functools.cached_property
    def _matcher(self) -> LLMatcher:
        matcher = self._before.deep_copy()
        if self._token is not None:
            matcher.consume_token(self._token)
        return matcher

    @functools.cached_property
    def _mask(self) -> NDArray[np.bool_]:
        mask = _mask_of(self._matcher, self._vocabulary.size)
        if self._matcher.is_error():
            raise UnmaskError(f"The grammar could not be followed further ({_reason(self._matcher)}); simplify it.")
        mask[list(self.end_tokens)] = self._matcher.is_accepting()
        return mask

    @functools.cached_property
    def _only(self) -> int | None:
        """Several end tokens are no choice either."""
        if np.count_nonzero(self._mask) > max(1, len(self.end_tokens)):
            return None
        allowed: Sequence[int] = np.flatnonzero(self._mask).tolist()
        return allowed[0] if len(allowed) == 1 or all(token in self.end_tokens for token in allowed) else None


def _compiled(trie: LLTokenizer, source: str, param: str) -> LLMatcher:
    check_cancelled()
    matcher = LLMatcher(trie, source, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise RequestError(f"{param} cannot be enforced: {_reason(matcher)}.", param)
    return matcher


@functools.cache
def _bytewise() -> LLTokenizer:
    return LLTokenizer("byte")


def _with_markup_as_text(tokenizer: Tokenizer) -> str:
    """llguidance takes any added token in angle brackets for a control token, and would bar `<code>` from all text."""
    added = {own: token for own, token in tokenizer.added.items() if token not in tokenizer.control_tokens}
    markup = set(filter(_MARKUP.fullmatch, added))
    if not markup:
        return tokenizer.to_json()
    described = json.loads(tokenizer.to_json())
    if isinstance(vocabulary := described["model"]["vocab"], dict):
        vocabulary.update(tokenizer.added)  # so that each keeps its id
    described["added_tokens"] = [token for token in described["added_tokens"] if token["content"] not in markup]
    return json.dumps(described)


def _mask_of(matcher: LLMatcher, size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=size, bitorder="little").view(bool)


def _reason(matcher: LLMatcher) -> str:
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    telling = [line for line in lines if line.startswith("error:")] or lines
    return re.sub(r"^at \d+\(\d+\): |^error: ", "", telling[0])[:200]
