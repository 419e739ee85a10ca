"""For denoisers that predict each slot by itself, knowing nothing of the context's matches."""

from collections.abc import Mapping, Sequence

import numpy as np

from unmask.backends.interface import Guess
from unmask.storage import Floats

_CANDIDATES = 8  # for each slot


def refined(logits: Floats, guesses: Sequence[Sequence[Guess]]) -> tuple[Floats, list[dict[int, float]]]:
    """`Denoiser.refine` for a slot that is a row of logits. Paths need no memory."""
    best, odds = np.argpartition(logits, -min(_CANDIDATES, len(logits)))[-_CANDIDATES:], np.exp(logits - logits.max())
    chances = dict(zip(best.tolist(), (odds[best] / odds.sum()).tolist(), strict=True))
    return np.empty((len(guesses), 0), np.float32), blended(chances, guesses)


def blended(chances: Mapping[int, float], guesses: Sequence[Sequence[Guess]]) -> list[dict[int, float]]:
    """The next token's chances after each candidate: that candidate's matches, and the slot's for what they leave."""
    blends = []
    for own in guesses:
        left = 1 - sum(guess.chance for guess in own)
        blend = {token: left * chance for token, chance in chances.items()}
        blends.append(blend | {guess.token: guess.chance + blend.get(guess.token, 0.0) for guess in own})
    return blends
