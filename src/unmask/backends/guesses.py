"""For drafters that know nothing of the context's matches."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from unmask.backends.interface import Guess
from unmask.storage import Floats

CANDIDATES = 8  # for each row

Ranking = list[dict[int, float]]  # each row's likeliest tokens, with their probabilities


def ranking_of(tokens: NDArray[Any], probabilities: Floats) -> Ranking:
    """A row whose logits were not finite names no token."""
    rows = zip(tokens.tolist(), probabilities.tolist(), strict=True)
    return [{int(token): share for token, share in zip(*row, strict=True) if share > 0} for row in rows]


def blended(probabilities: Mapping[int, float], guesses: Sequence[Sequence[Guess]]) -> list[dict[int, float]]:
    """For each candidate, the next token's probabilities: its matches, and the slot's for what they leave."""
    blends = []
    for own in guesses:
        left = 1 - sum(guess.probability for guess in own)
        blend = {token: left * probability for token, probability in probabilities.items()}
        blends.append(blend | {guess.token: guess.probability + blend.get(guess.token, 0.0) for guess in own})
    return blends
