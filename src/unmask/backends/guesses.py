"""For denoisers that predict each slot by itself, knowing nothing of the context's matches."""

from collections.abc import Mapping, Sequence

from unmask.backends.interface import Guess


def blended(chances: Mapping[int, float], guesses: Sequence[Sequence[Guess]]) -> list[dict[int, float]]:
    """The next token's chances after each candidate: that candidate's matches, and the slot's for what they leave."""
    blends = []
    for own in guesses:
        left = 1 - sum(guess.chance for guess in own)
        blend = {token: left * chance for token, chance in chances.items()}
        blends.append(blend | {guess.token: guess.chance + blend.get(guess.token, 0.0) for guess in own})
    return blends
