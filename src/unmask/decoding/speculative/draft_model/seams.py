"""Crosses between tokens and text at the end of a longer text, where neither can be converted by itself."""

from collections.abc import Sequence

from unmask.loading.tokenizer import Tokenizer

LOOK_BACK = 4  # tokens that can bear on how the next ones are spelt or split
HALF_A_CHARACTER = "\ufffd"


class TextEnd:
    """The last few tokens of a text."""

    def __init__(self, tokenizer: Tokenizer, tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._tokens = list(tokens[-LOOK_BACK:])
        self._text = tokenizer.decode(self._tokens)
        self._split: list[int] | None = None

    def text_of(self, more: Sequence[int]) -> str:
        """What more tokens add."""
        whole = self._text.rstrip(HALF_A_CHARACTER)
        return self._tokenizer.decode([*self._tokens, *more])[len(whole) :]

    def tokens_of(self, more: str) -> tuple[int, ...] | None:
        """The tokens that more text adds. None if it would be joined to the last one: a model seldom goes on so."""
        if self._split is None:
            self._split = self._tokenizer.encode_text(self._text)
        tokens = self._tokenizer.encode_text(self._text + more)
        return tuple(tokens[len(self._split) :]) if tokens[: len(self._split)] == self._split else None
