"""From a published denoiser's slot to the next token's probabilities, for each candidate in the slot before it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from unmask.backends.guesses import CANDIDATES, Ranking, blended
from unmask.backends.interface import Guess
from unmask.storage import Floats

if TYPE_CHECKING:
    from unmask.loading.dflash import DFlash


class SlotReader(ABC):
    """A slot is a row of logits. With a selector, the weights that it gives each of its dimensions follow them."""

    def __init__(self, dflash: "DFlash") -> None:
        self.hidden_layers = dflash.hidden_layers
        self.block = dflash.block
        self._dflash = dflash
        self._shape = dflash.architecture
        self._tables = {name: dflash.table(name) for name in ("predecessor", "successor") if name in dflash.names}

    @abstractmethod
    def _likeliest(self, logits: Floats, count: int, bigrams: Floats | None = None) -> Ranking:
        """Of one row of logits; or of one for each row of `bigrams`, with what the bigram matrix makes of it added."""

    def refine(
        self, slot: Floats, memories: Floats | None, tokens: Sequence[int], guesses: Sequence[Sequence[Guess]]
    ) -> tuple[Floats, list[dict[int, float]]]:
        """Paths need no memory."""
        logits, weights = np.split(slot, [self._shape.vocabulary])
        if self._dflash.selector_rank:
            rankings = self._selected(logits, weights, tokens)
        elif self._dflash.bigram_rank:
            rankings = self._likeliest(logits, CANDIDATES, self._tables["predecessor"][tokens])
        else:
            rankings = self._likeliest(logits, CANDIDATES) * len(tokens)
        blends = [blended(ranking, [own])[0] for ranking, own in zip(rankings, guesses, strict=True)]
        return np.empty((len(tokens), 0), np.float32), blends

    def _selected(self, logits: Floats, weights: Floats, tokens: Sequence[int]) -> Ranking:
        """The selector shares out what the slot gives its best few together."""
        [best] = self._likeliest(logits, self._dflash.selected)
        candidates = list(best)
        edges = (self._tables["predecessor"][tokens] * weights) @ self._tables["successor"][candidates].T
        scores = logits[candidates] + edges
        odds = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-np.inf))
        shares = sum(best.values()) * odds / odds.sum(axis=1, keepdims=True)
        return [dict(zip(candidates, row, strict=True)) for row in shares.tolist()]

    def _block_of(self, anchor: int) -> list[int]:
        return [anchor, *[self._dflash.mask] * (self.block - 1)]
