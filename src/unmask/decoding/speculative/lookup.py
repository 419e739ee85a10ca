"""Guesses what comes next from what followed the same tokens earlier in the text."""

from collections import defaultdict, deque
from collections.abc import Sequence

from unmask.backends.interface import Guess
from unmask.loading.denoiser import GUESSES

# Earlier occurrences of the text's end: the index just past each, and how many tokens match there.
Matches = dict[int, int]

_LONGEST = 32
_NEWEST = 16  # occurrences of a token that may start a match, which bounds the work on any text
_KEPT = 32  # longer matches that are followed at once

# Each match votes for the token after it. Fitted to SmolLM2-360M's answers.
_VOTES = [length**2.1 for length in range(_LONGEST + 1)]


def _votes_for_none(votes: float) -> float:
    return float(4 + 0.47 * votes**0.75)


class Lookup:
    """An index of a list of tokens that changes only at its end."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._ends: defaultdict[int, list[int]] = defaultdict(list)
        self._length = 0
        self.matches: Matches = {}
        self._earlier: deque[Matches] = deque(maxlen=_LONGEST)  # as they were before each of the latest tokens

    def advance(self, length: int) -> None:
        """Takes in the text's first `length` tokens."""
        for index in range(self._length, length):
            token = self._tokens[index]
            self._length = index + 1
            self._earlier.append(self.matches)
            self.matches = self.after(self.matches, token) if length - index <= 2 * _LONGEST else {}
            self._ends[token].append(index + 1)

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens, before the text changes after them."""
        if length >= self._length:
            return
        is_remembered = self._length - length <= len(self._earlier)
        while self._length > (length if is_remembered else max(0, length - 2 * _LONGEST)):
            self._length -= 1
            self._ends[self._tokens[self._length]].pop()
            self.matches = self._earlier.pop() if self._earlier else {}
        self.advance(length)

    def after(self, matches: Matches, token: int) -> Matches:
        """The matches of a text that has `matches`, once `token` is added to it."""
        tokens = self._tokens
        longer = [(min(length + 1, _LONGEST), end + 1) for end, length in matches.items() if tokens[end] == token]
        if len(longer) > _KEPT:
            longer = sorted(longer)[-_KEPT:]
        found = dict.fromkeys(self._ends.get(token, [])[-_NEWEST:], 1)
        found.update((end, length) for length, end in longer)
        found.pop(self._length, None)  # nothing follows the text's own end
        return found

    def guesses(self, matches: Matches) -> list[Guess]:
        """The likeliest next tokens, best first. The newer match wins a tie."""
        tallies: dict[int, tuple[float, int, int]] = {}
        total = 0.0
        for end, length in matches.items():
            token = self._tokens[end]
            vote = _VOTES[length]
            votes, newest, longest = tallies.get(token, (0.0, 0, 0))
            tallies[token] = (votes + vote, max(newest, end), max(longest, length))
            total += vote
        total += _votes_for_none(total)
        best = sorted(tallies, key=tallies.__getitem__, reverse=True)[:GUESSES]
        return [Guess(token, tallies[token][2], tallies[token][0] / total) for token in best]

    def continuation(self, count: int) -> tuple[Sequence[int], int]:
        """Up to `count` tokens that followed the longest match, and its length."""
        length, end = max(((length, end) for end, length in self.matches.items()), default=(0, self._length))
        return self._tokens[end : min(end + count, self._length)], length
