"""What a request's own text, and the prediction that came with it, say of the tokens to come."""

from collections.abc import Sequence

from unmask.backends.interface import Guess
from unmask.decoding.speculative.lookup import Lookup, Matches
from unmask.decoding.speculative.tree import Distribution, Node

_COPYING = 12  # a match this long is a copy, and how reliable copies are differs from request to request
_SURE_COPY = 0.96  # past this, no network has anything to add


class Context:
    def __init__(self, tokens: Sequence[int], prediction: Sequence[int]) -> None:
        self._tokens = tokens
        # What the lookup sees: the prediction, as if it had already followed the prompt's end once, then `tokens`.
        self._text = [*tokens[-_COPYING:], *prediction] if prediction else []
        self._offset = len(self._text)
        self._lookup = Lookup(self._text)
        self._copied = 40.0 if prediction else 19.0
        self._miscopied = 1.0

    def advance(self, length: int) -> None:
        """Looks for matches of the first `length` tokens' end."""
        self._text += self._tokens[len(self._text) - self._offset :]
        self._lookup.advance(self._offset + length)

    def rewind(self, length: int) -> None:
        """Says that the tokens after the first `length` have changed."""
        self._lookup.rewind(self._offset + length)
        del self._text[self._offset + length :]

    def continuation(self, count: int) -> tuple[Sequence[int], int]:
        """Up to `count` tokens that followed the longest match, and its length."""
        return self._lookup.continuation(count)

    @property
    def is_sure(self) -> bool:
        return self.continuation(0)[1] >= _COPYING and self._copy_probability > _SURE_COPY

    def guesses(self, node: Node) -> list[Guess]:
        """For the token after a node, whose parent has been asked about."""
        earlier = node.parent.matches if node.parent else None
        node.matches = self._lookup.matches if earlier is None else self._lookup.after(earlier, node.token)
        return self._lookup.guesses(node.matches)

    def distribution(self, guesses: Sequence[Guess]) -> Distribution:
        sure = self._copy_probability
        if guesses and guesses[0].length >= _COPYING and guesses[0].probability < sure:
            scale = (1 - sure) / (1 - guesses[0].probability)
            return {guess.token: guess.probability * scale for guess in guesses} | {guesses[0].token: sure}
        return {guess.token: guess.probability for guess in guesses}

    def update(self, matches: Matches, accepted: Sequence[int]) -> None:
        """Takes the tokens that really followed a text with those matches."""
        for token in accepted:
            guesses = self._lookup.guesses(matches)
            if guesses and guesses[0].length >= _COPYING:
                self._copied = 0.995 * self._copied + (token == guesses[0].token)
                self._miscopied = 0.995 * self._miscopied + (token != guesses[0].token)
            matches = self._lookup.after(matches, token)

    @property
    def _copy_probability(self) -> float:
        return self._copied / (self._copied + self._miscopied)
