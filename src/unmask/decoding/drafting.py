"""Grows a tree of likely continuations, as large as its rows are worth."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unmask._core import gumbel
from unmask.backends.interface import Denoiser, Sampling
from unmask.decoding.decoder import Budget
from unmask.decoding.lookup import Lookup, Matches
from unmask.storage import Floats

_NEGLIGIBLE = 0.02
_USUAL_BEST_CHILD = 0.75  # a node is expanded if a child with this share of its chance would get a row
_MEAN_NOISE = 0.5772


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None" = None
    chance: float = 1.0  # that the model takes the whole path to here
    matches: Matches | None = None  # set once the node is expanded
    memory: Floats | None = None  # the denoiser's, of the path to here


class Drafter:
    """Drafts for one request. Nothing here can change an answer, only how many passes it takes."""

    def __init__(self, tokens: Sequence[int], sampling: Sampling, denoiser: Denoiser | None) -> None:
        self._tokens = tokens
        self._sampling = sampling
        self._denoiser = denoiser
        self._lookup = Lookup(tokens)
        self._favourite: tuple[int, float] | None = None
        self._hits = self._promised = 4.0

    def draft(self, pages: Sequence[int], gist: Floats | None, budget: Budget, depth_limit: int) -> list[Node]:
        """The last settled token and the nodes that are worth a row. Parents come before their children."""
        self._lookup.advance(len(self._tokens))
        block = self._denoise(pages, gist, budget)
        times = [budget.time(rows) for rows in range(1, budget.rows + 1)]
        trust = min(1.0, self._hits / self._promised)

        frontier = [Node(self._tokens[-1])]
        nodes = frontier.copy()
        self._favourite = None
        for depth in range(depth_limit):
            children = []
            for parent, chances in zip(frontier, self._expand(frontier, block, depth), strict=True):
                chances = self._under_sampling(chances, len(self._tokens) + depth)
                if depth == 0:
                    self._favourite = max(chances.items(), key=lambda item: item[1], default=None)
                reach = parent.chance * trust
                children += [Node(token, parent, reach * p) for token, p in chances.items() if reach * p > _NEGLIGIBLE]
            nodes = _worthwhile(nodes + children, times)
            promising = _price(nodes, times) / _USUAL_BEST_CHILD
            frontier = [node for node in nodes if node.parent in frontier and node.chance > promising]
            if not frontier:
                break
        return nodes

    def learn(self, token: int) -> None:
        """Takes the token that really followed the last draft's root. Drafts that keep failing then shrink."""
        if self._favourite:
            self._hits = 0.97 * self._hits + (token == self._favourite[0])
            self._promised = 0.97 * self._promised + self._favourite[1]

    def _denoise(self, pages: Sequence[int], gist: Floats | None, budget: Budget) -> Floats | None:
        # Denoising costs about a row, and a first guess is right about two times in three. Under load that is a loss.
        if self._denoiser is None or gist is None or budget.time(3) > 1.65 * budget.time(1):
            return None
        suggested, length = self._lookup.continuation(self._denoiser.block - 1)
        return self._denoiser.denoise(pages, len(self._tokens) - 1, gist, [self._tokens[-1], *suggested], length)

    def _expand(self, frontier: list[Node], block: Floats | None, depth: int) -> list[dict[int, float]]:
        """The chances of each node's next token: the denoiser's within its block, the context's beyond it."""
        guesses = []
        for node in frontier:
            earlier = node.parent.matches if node.parent else None
            node.matches = self._lookup.matches if earlier is None else self._lookup.after(earlier, node.token)
            guesses.append(self._lookup.guesses(node.matches))
        if self._denoiser is None or block is None or depth >= len(block):
            return [{guess.token: guess.chance for guess in own} for own in guesses]

        before = np.array([node.parent.memory for node in frontier if node.parent]) if depth else None
        memories, chances = self._denoiser.refine(block[depth], before, [node.token for node in frontier], guesses)
        for node, memory in zip(frontier, memories, strict=True):
            node.memory = memory
        return chances

    def _under_sampling(self, chances: dict[int, float], position: int) -> dict[int, float]:
        """Weighs the candidates by the very noise that the model's pick will get."""
        if not self._sampling.temperature:
            return chances
        key, weight = self._sampling.key(position), min(1.0, self._sampling.temperature)
        odds = {token: chance * math.exp(weight * gumbel(key, token)) for token, chance in chances.items()}
        others = max(1e-9, 1 - sum(chances.values())) * math.exp(weight * _MEAN_NOISE)
        total = sum(odds.values()) + others
        return {token: odd / total for token, odd in odds.items()}


def _worthwhile(nodes: list[Node], times: Sequence[float]) -> list[Node]:
    """The likeliest nodes, as many as give the most expected tokens per unit of time."""
    nodes.sort(key=lambda node: -node.chance)  # stable, so a parent stays ahead of an equally likely child
    expected = itertools.accumulate(node.chance for node in nodes)
    rates = [tokens / time for tokens, time in zip(expected, times, strict=False)]
    return nodes[: rates.index(max(rates)) + 1]


def _price(nodes: Sequence[Node], times: Sequence[float]) -> float:
    """The chance that a new node needs: to pay for one more row, or to displace the least likely node."""
    if len(nodes) == len(times):
        return nodes[-1].chance
    rate = sum(node.chance for node in nodes) / times[len(nodes) - 1]
    return min(nodes[-1].chance, rate * (times[len(nodes)] - times[len(nodes) - 1]))
