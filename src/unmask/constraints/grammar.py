"""Grammars, compiled and matched by llguidance."""

import functools
import re
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from unmask.backends.interface import LogitsRequest
from unmask.constraints.repetition import Punctuation, Rambling
from unmask.decoding.constraint import FINISHED, Constraint
from unmask.errors import RequestError, UnmaskError
from unmask.loading.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20


class Vocabulary:
    """The bytes of each token. Indexing them takes a moment and some memory, so it waits for the first need."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None

    @property
    def trie(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._trie is None:
                try:
                    ends = sorted(self.tokenizer.end_tokens) or None
                    self._trie = LLTokenizer(self.tokenizer.to_json(), self.size, ends)
                except ValueError as error:
                    message = f"This model's tokenizer cannot be read as bytes ({error}); ask for plain text."
                    raise RequestError(message) from None
            return self._trie

    def bytes_of(self, token: int) -> bytes:
        return self.trie.decode_bytes([token])

    @functools.cached_property
    def punctuation(self) -> Punctuation:
        return Punctuation.of([self.bytes_of(token) for token in range(self.size)])


class Grammar:
    """A grammar that has compiled. llguidance bounds that work, and does it without the GIL."""

    def __init__(self, vocabulary: Vocabulary, source: str, param: str, json_after: str | None = None) -> None:
        """From the first `json_after` in the text on, it is JSON, and is kept from rambling."""
        from llguidance import LLMatcher, LLParserLimits

        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{param} makes a grammar of over {MAX_GRAMMAR_CHARACTERS >> 20} MB; shorten it.", param)
        self._vocabulary = vocabulary
        self._rambling = None if json_after is None else Rambling(vocabulary.punctuation, json_after.encode())
        limits = LLParserLimits(verbose_errors=False, max_items_in_row=10_000)
        self._matcher = LLMatcher(vocabulary.trie, source, log_level=0, limits=limits)
        self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise RequestError(f"{param} cannot be enforced ({_reason(self._matcher)}); change it.", param)

    def constraint(self, end_tokens: Collection[int]) -> Constraint:
        return _Parsed(self._vocabulary, end_tokens, self._matcher, None, self._rambling)


class _Parsed(Constraint):
    """Most drafted tokens never get a row, so the work waits for the first question.

    Each constraint copies its parent's matcher. Rolling a single one back would be cheaper, but llguidance then
    sometimes gives the mask that it cached for another branch.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        end_tokens: Collection[int],
        before: "LLMatcher",
        token: int | None,
        rambling: Rambling | None,
    ) -> None:
        super().__init__(end_tokens)
        self._vocabulary = vocabulary
        self._before, self._token, self._rambling_before = before, token, rambling
        self._next = WeakValueDictionary[int, Constraint]()  # so that settling a drafted token finds its mask made

    def allows(self, token: int) -> bool:
        return bool(self._mask[token])

    def after(self, token: int) -> Constraint:
        if token in self.end_tokens:
            return FINISHED
        following = _Parsed(self._vocabulary, self.end_tokens, self._matcher, token, self._rambling)
        return self._next.setdefault(token, following)

    def forced(self) -> int | None:
        return self._only

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        return wanted._replace(allowed=self._mask, bias=self._rambling.bias() if self._rambling else None)

    @functools.cached_property
    def _matcher(self) -> "LLMatcher":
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

    @functools.cached_property
    def _rambling(self) -> Rambling | None:
        if self._token is None or self._rambling_before is None:
            return self._rambling_before
        return self._rambling_before.after(self._vocabulary.bytes_of(self._token))


def _mask_of(matcher: "LLMatcher", size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=size, bitorder="little").view(bool)


def _reason(matcher: "LLMatcher") -> str:
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    telling = [line for line in lines if line.startswith("error:")] or lines
    return re.sub(r"^at \d+\(\d+\): |^error: ", "", telling[0])[:200]
