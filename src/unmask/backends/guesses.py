"""For denoisers that predict each slot by itself, knowing nothing of the context's matches."""

from collections.abc import Mapping, Sequence

import numpy as np

from unmask.backends.interface import Guess
from unmask.storage import Floats

_CANDIDATES = 8  # for each slot


def refined(logits: Floats, guesses: Sequence[Sequence[Guess]]) -> tuple[Floats, list[dict[int, float]]]:
    """`Denoiser.refine` for a slot that is a row of logits. Paths need no memory."""
    best = np.argpartition(logits, -min(_CANDIDATES, len(logits)))[-_CANDIDATES:]
    odds = np.exp(logits - logits.max())
    probabilities = dict(zip(best.tolist(), (odds[best] / odds.sum()).tolist(), strict=True))
    return np.empty((len(guesses), 0), np.float32), blended(probabilities, guesses)


def blended(probabilities: Mapping[int, float], guesses: Sequence[Sequence[Guess]]) -> list[dict[int, float]]:
    """For each candidate, the next token's probabilities: its matches, and the slot's for what they leave."""
    blends = []
    for own in guesses:
        left = 1 - sum(guess.probability for guess in own)
        blend = {token: left * probability for token, probability in probabilities.items()}
        blends.append(blend | {guess.token: guess.probability + blend.get(guess.token, 0.0) for guess in own})
    return blends
