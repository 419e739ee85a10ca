"""Grows a tree of likely continuations, as large as its rows are worth."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unmask._core import gumbel
from unmask.backends.interface import Sampling
from unmask.decoding.constraint import Constraint
from unmask.decoding.decoder import Budget
from unmask.decoding.speculative.lookup import Matches

MAX_CHILDREN = 8  # of a node; with 1, every draft is a chain
PACE = 0.15  # at which what is usual follows the latest cycles
USUAL_BEST_CHILD = 0.75  # the share of a node's probability that its likeliest child has
_NEGLIGIBLE = 0.02
_MEAN_NOISE = 0.5772


@dataclass(eq=False, slots=True)
class Node:
    token: int
    constraint: Constraint  # for the token after this one
    parent: "Node | None" = None
    probability: float = 1.0  # that the model takes the whole path to here
    matches: Matches | None = None  # set once the node is expanded


Tree = list[Node]  # the last settled token first, and parents before their children
Distribution = dict[int, float]  # over the next token. What it lacks of 1 belongs to tokens that it does not name
Predict = Callable[[list[Node], int], list[Distribution]]  # for the nodes at one depth


class TreeGrower:
    """Grows one request's trees. It learns how far to trust their probabilities, and what a row's time is worth."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._favourite: tuple[int, float] | None = None  # the last root's likeliest child
        self._hits = self._promised = 4.0
        self._usual_rows = 3.0
        self._usual_tokens = 2.0
        self.drafting_time = 0.2  # between two passes, relative to a pass of one row

    def grow(self, root: Node, position: int, predict: Predict, budget: Budget, max_depth: int, forced: int) -> Tree:
        """`position` is that of the root's children. `forced` rows come before the root's."""
        prices = self.prices(budget, forced)
        trust = min(1.0, self._hits / self._promised)
        frontier = [root]
        nodes = [root]
        self._favourite = None
        for depth in range(max_depth):
            children = []
            for parent, distribution in zip(frontier, predict(frontier, depth), strict=True):
                distribution = with_noise(_permitted(distribution, parent.constraint), self._sampling, position + depth)
                ranked = sorted(distribution.items(), key=lambda item: -item[1])[:MAX_CHILDREN]
                if depth == 0 and ranked:
                    self._favourite = ranked[0]
                reach = parent.probability if depth else trust  # once: compounded, it would cut long copies short
                children += _children(parent, reach, ranked)
            nodes = _worthwhile(nodes + children, prices)
            # A new node must pay for one more row, or displace the least likely node.
            next_price = prices[len(nodes) - 1] if len(nodes) <= len(prices) else math.inf
            promising = min(next_price, nodes[-1].probability) / USUAL_BEST_CHILD
            frontier = [node for node in nodes if node.parent in frontier and node.probability > promising]
            if not frontier:
                break
        self._usual_rows += PACE * (len(nodes) - self._usual_rows)
        self._usual_tokens += PACE * (sum(node.probability for node in nodes) - self._usual_tokens)
        return nodes

    def update(self, token: int) -> None:
        """Takes the token that really followed the last root. Drafts that keep failing then shrink."""
        if self._favourite:
            self._hits = 0.97 * self._hits + (token == self._favourite[0])
            self._promised = 0.97 * self._promised + self._favourite[1]

    def rate(self, budget: Budget) -> float:
        """The tokens that a unit of time usually delivers.

        Judging a cycle by its own rate instead would cut sure drafts short, and pad out hopeless ones.
        """
        between = self.drafting_time * budget.time(1)
        usual = self._usual_tokens / (budget.time(round(self._usual_rows)) + between)
        return max(usual, 1 / (budget.time(1) + between))  # when the load jumps, what was usual is worse than no draft

    def prices(self, budget: Budget, forced: int) -> list[float]:
        """For each row after the root's, the tokens that its time would usually deliver."""
        times = [budget.time(rows) for rows in range(forced + 1, max(budget.rows, forced + 1) + 1)]
        rate = self.rate(budget)
        return [rate * (after - before) for before, after in itertools.pairwise(times)]


def noise_factor(sampling: Sampling, position: int, token: int) -> float:
    """How much likelier than usual a token is, given the very noise that the model's sample will get."""
    weight = min(1.0, sampling.temperature)
    return math.exp(weight * (gumbel(sampling.key(position), token) - _MEAN_NOISE)) if weight else 1.0


def with_noise(distribution: Distribution, sampling: Sampling, position: int) -> Distribution:
    if not sampling.temperature:
        return distribution
    odds = {token: share * noise_factor(sampling, position, token) for token, share in distribution.items()}
    total = sum(odds.values()) + max(1e-9, 1 - sum(distribution.values()))
    return {token: odd / total for token, odd in odds.items()}


def _permitted(distribution: Distribution, constraint: Constraint) -> Distribution:
    """What a grammar rules out makes the rest likelier."""
    if (token := constraint.forced()) is not None:
        return {token: 1.0}
    kept = {token: share for token, share in distribution.items() if constraint.allows(token)}
    if len(kept) == len(distribution):
        return distribution
    left = max(1 - sum(distribution.values()), 1e-6) + sum(kept.values())
    return {token: share / left for token, share in kept.items()}


def _children(parent: Node, reach: float, ranked: Sequence[tuple[int, float]]) -> list[Node]:
    """A token that ends the answer needs no row: nothing is sampled after it."""
    likely = ((token, reach * share) for token, share in ranked if reach * share > _NEGLIGIBLE)
    children = (Node(token, parent.constraint.after(token), parent, probability) for token, probability in likely)
    return [child for child in children if not child.constraint.finished]


def _worthwhile(nodes: list[Node], prices: Sequence[float]) -> Tree:
    """The likeliest nodes, as many as bring the most beyond their price. A dear row can open cheap ones behind it."""
    nodes.sort(key=lambda node: -node.probability)  # stable, so a parent stays ahead of an equally likely child
    totals = _net_totals([node.probability for node in nodes[1:]], prices)
    return nodes[: 1 + totals.index(max(totals))]


def net_worth(probabilities: Sequence[float], prices: Sequence[float]) -> float:
    """The tokens that the best tree of such nodes brings beyond its rows' price."""
    return max(_net_totals(sorted(probabilities, reverse=True), prices))


def _net_totals(ranked: Sequence[float], prices: Sequence[float]) -> list[float]:
    return list(itertools.accumulate(map(operator.sub, ranked, prices), initial=0.0))
