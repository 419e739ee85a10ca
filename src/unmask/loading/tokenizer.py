"""Prompts to token ids, and back."""

import bisect
import math
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from unmask.cancellation import check_cancelled
from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.template import ChatTemplate

_WINDOW = 1 << 16  # characters. The library takes some 400 bytes for each, so a longer text is read in windows
_OVERLAP = 64  # tokens at either edge of a window, which only serve as context

_BRACKETED = re.compile(r"<\S+>|\[\S+\]")
_HTML_TAG = re.compile(r"</?(?!think|mask)[a-z0-9]+>")
_TRUST = uuid.uuid4().hex


def as_markup(text: str) -> str:
    """Marks text that the server writes into a message, so that its spellings of tokens are those tokens."""
    return f"{_TRUST}{text}{_TRUST}"


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = self._open()
        self.template = ChatTemplate(checkpoint)
        added = self._tokenizer.get_added_tokens_decoder()
        self.added = {token.content: index for index, token in added.items()}
        self.control_tokens = frozenset(index for index, token in added.items() if token.special)
        spellings = [token.content for token in added.values() if token.special or self._is_markup(token.content)]
        longest_first = sorted(spellings, key=len, reverse=True)
        self._markup = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.end_tokens = checkpoint.end_tokens

    def encode(self, text: str, add_special_tokens: bool = True, limit: float = math.inf) -> list[int]:
        """A raw prompt, in which spellings of control tokens are those tokens. It may stop early once past `limit`."""
        return _collect(self.encode_in_pieces(text, add_special_tokens), limit)

    def encode_in_pieces(self, text: str, add_special_tokens: bool = True) -> Iterator[list[int]]:
        """As `encode`, in bounded memory."""
        if len(text) <= _WINDOW:
            yield _encode_short(self._tokenizer, text, add_special_tokens)
            return
        before, after = self._special_tokens_around() if add_special_tokens else ([], [])
        yield before
        yield from _encode_windows(self._tokenizer, text)
        yield after

    def encode_text(self, text: str) -> list[int]:
        """Text that stays text, whatever it spells."""
        tokenizer = self._literal if self._markup.search(text) else self._tokenizer
        if len(text) <= _WINDOW:
            return _encode_short(tokenizer, text)
        return _collect(_encode_windows(tokenizer, text), math.inf)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], limit: float = math.inf, /, **variables: Any
    ) -> list[int]:
        """A conversation, in which only the template can write markup tokens: other spellings stay text."""
        wedge = uuid.uuid4().hex  # driven into each spelling, to tell it from the template's own

        def disguised(value: Any) -> Any:
            if isinstance(value, str):
                parts = value.split(_TRUST)
                parts[::2] = [self._markup.sub(lambda found: wedge.join(found[0]), part) for part in parts[::2]]
                return "".join(parts)
            if isinstance(value, Mapping):
                return {disguised(key): disguised(item) for key, item in value.items()}
            return [disguised(item) for item in value] if isinstance(value, list | tuple) else value

        def pieces(rendered: str) -> Iterator[list[int]]:
            for index, piece in enumerate(self._markup.split(rendered)):
                if index % 2:
                    yield [self.added[piece]]
                else:
                    yield from _encode_windows(
                        self._literal if wedge in piece else self._tokenizer, piece.replace(wedge, "")
                    )

        rendered = self.template.render(disguised(messages), **disguised(variables))
        if wedge in rendered:
            return _collect(pieces(rendered), limit)
        return self.encode(rendered, add_special_tokens=False, limit=limit)

    def encode_reply_to_answer(self, text: str) -> list[int]:
        """What leads from the end of an answer, through a message of the user's, to the start of the next answer."""
        answer = uuid.uuid4().hex
        message = uuid.uuid4().hex
        turns = [("user", "?"), ("assistant", answer), ("user", message)]
        rendered = self.template.render([{"role": role, "content": content} for role, content in turns])
        before, _, after = rendered.rpartition(answer)[2].partition(message)
        if self._markup.search(text):
            return [*self.encode(before, False), *self.encode_text(text), *self.encode(after, False)]
        return self.encode(before + text + after, add_special_tokens=False)

    def decode(self, tokens: Sequence[int], controls: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not controls))

    def token_id(self, spelling: str) -> int | None:
        return self._tokenizer.token_to_id(spelling)

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the characters that one token stands for."""
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """The same vocabulary, shared, without the added tokens."""
        literal = tokenizers.Tokenizer(self._tokenizer.model)
        literal.normalizer = self._tokenizer.normalizer
        literal.pre_tokenizer = self._tokenizer.pre_tokenizer
        return literal

    def _is_markup(self, spelling: str) -> bool:
        """Not all markup is marked special, and some added tokens are ordinary text: runs of spaces, or HTML."""
        if not _BRACKETED.fullmatch(spelling):
            return False
        return not _HTML_TAG.fullmatch(spelling) or self.template.mentions(spelling)

    def _special_tokens_around(self) -> tuple[list[int], list[int]]:
        encoding = self._tokenizer.encode("a")
        own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def _open(self) -> tokenizers.Tokenizer:
        text = self._checkpoint.tokenizer_text()
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            files = self._checkpoint.small_files
            culprit = files.describe("tokenizer.json" if files.has("tokenizer.json") else "vocab.json with merges.txt")
            raise UnmaskError(f"{culprit} is not a valid tokenizer; download or copy it again.") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _encode_short(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Unlike encode(), the batch call lets go of the GIL, which the engine needs between passes.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _encode_windows(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """Windows overlap, and each begins at a token of the one before, so the tokens are those of the whole text."""
    start = 0  # of the window
    done = 0  # the tokens that begin before this character have been given
    while True:
        check_cancelled()
        [encoding] = tokenizer.encode_batch([text[start : start + _WINDOW]], add_special_tokens=False)
        starts = [start + begin for begin, _ in encoding.offsets]
        first = bisect.bisect_left(starts, done)
        if start < done and starts[first : first + 1] != [done]:  # it was split otherwise, so read on without overlap
            start = done
        elif start + _WINDOW >= len(text):
            yield encoding.ids[first:]
            return
        elif len(starts) - first <= 4 * _OVERLAP:  # the tokenizer drops most of this text, as BERT's does spaces
            yield encoding.ids[first:]
            start = done = start + _WINDOW
        else:
            done = starts[-_OVERLAP]
            yield encoding.ids[first : bisect.bisect_left(starts, done)]
            start = starts[-2 * _OVERLAP]


def _collect(pieces: Iterable[list[int]], limit: float) -> list[int]:
    tokens: list[int] = []
    for piece in pieces:
        tokens += piece
        if len(tokens) > limit:
            break
    return tokens
