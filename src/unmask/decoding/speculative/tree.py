"""Grows a tree of likely continuations, as large as its rows are worth."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unmask._core import gumbel
from unmask.backends.interface import Denoiser, Guess, Sampling
from unmask.decoding.constraint import Constraint
from unmask.decoding.decoder import Budget
from unmask.decoding.speculative.lookup import Lookup, Matches
from unmask.storage import Floats

MAX_CHILDREN = 8  # of a node; with 1, every draft is a chain
_NEGLIGIBLE = 0.02
_PACE = 0.15  # at which what is usual follows the latest cycles
_BETWEEN_PASSES = 0.2  # the time of drafting and of the engine, relative to a pass of one row
_HOPELESS = 1.15  # tokens a cycle, below which the denoiser costs more than it brings
_LONGEST_REST = 5  # cycles, after which it gets another try
_USUAL_BEST_CHILD = 0.75  # a node is expanded if a child with this share of its probability would get a row
_MEAN_NOISE = 0.5772
_COPYING = 12  # a match this long is a copy, and how reliable copies are differs from request to request
_SURE_COPY = 0.96  # past this, the denoiser has nothing to add


@dataclass(eq=False, slots=True)
class Node:
    token: int
    constraint: Constraint  # for the token after this one
    parent: "Node | None" = None
    probability: float = 1.0  # that the model takes the whole path to here
    matches: Matches | None = None  # set once the node is expanded
    memory: Floats | None = None  # the denoiser's, of the path to here


class Drafter:
    """Drafts for one request. Nothing here can change an answer, only how many passes it takes."""

    def __init__(
        self, tokens: Sequence[int], sampling: Sampling, denoiser: Denoiser | None, prediction: Sequence[int] = ()
    ) -> None:
        self._tokens = tokens
        self._sampling = sampling
        self._denoiser = denoiser
        # What the lookup sees: the prediction, as if it had already followed the prompt's end once, then `tokens`.
        self._text = [*tokens[-_COPYING:], *prediction] if prediction else []
        self._offset = len(self._text)
        self._lookup = Lookup(self._text)
        self._favourite: tuple[int, float] | None = None
        self._hits = self._promised = 4.0
        self._usual_rows, self._usual_tokens = 3.0, 2.0
        self._denoised_tokens = 2.0  # that a cycle with the denoiser delivers
        self._rested = 0  # cycles since the last one
        self._root_matches: Matches = {}
        self._copied, self._miscopied = 40.0 if prediction else 19.0, 1.0

    def rests_denoiser(self, budget: Budget) -> bool:
        """Denoising costs about a row, which is a loss under load, and while its drafts keep failing."""
        crowded = budget.time(3) > 1.45 * budget.time(1)
        return crowded or (self._denoised_tokens < _HOPELESS and self._rested < _LONGEST_REST)

    def draft(
        self,
        pages: Sequence[int],
        hidden_state: Floats | None,
        budget: Budget,
        depth_limit: int,
        constraint: Constraint,
        forced: int = 0,
    ) -> list[Node]:
        """The last settled token and the nodes that are worth a row. Parents come before their children.

        The model has not yet seen that token, nor the `forced` ones before it.
        """
        self._text += self._tokens[len(self._text) - self._offset :]
        block, root = self._begin(pages, hidden_state, constraint, forced)
        self._rested = self._rested + 1 if block is None else 0
        prices = self._prices(budget, forced)
        trust = min(1.0, self._hits / self._promised)

        frontier, nodes = [root], [root]
        self._favourite = None
        for depth in range(depth_limit):
            children = []
            for parent, probabilities in zip(frontier, self._expand(frontier, block, forced + depth), strict=True):
                probabilities = self._under_sampling(
                    _permitted(probabilities, parent.constraint), len(self._tokens) + depth
                )
                ranked = sorted(probabilities.items(), key=lambda item: -item[1])[:MAX_CHILDREN]
                if depth == 0 and ranked:
                    self._favourite = ranked[0]
                reach = parent.probability if depth else trust  # once: compounded, it would cut long copies short
                for token, probability in ranked:
                    if reach * probability > _NEGLIGIBLE and not (after := parent.constraint.after(token)).finished:
                        children.append(Node(token, after, parent, reach * probability))
            nodes = _worthwhile(nodes + children, prices)
            # A new node must pay for one more row, or displace the least likely node.
            next_price = prices[len(nodes) - 1] if len(nodes) <= len(prices) else math.inf
            promising = min(next_price, nodes[-1].probability) / _USUAL_BEST_CHILD
            frontier = [node for node in nodes if node.parent in frontier and node.probability > promising]
            if not frontier:
                break
        root.parent, self._root_matches = None, root.matches or {}
        self._usual_rows += _PACE * (len(nodes) - self._usual_rows)
        self._usual_tokens += _PACE * (sum(node.probability for node in nodes) - self._usual_tokens)
        return nodes

    def learn(self, tokens: Sequence[int]) -> None:
        """Takes the tokens that really followed the last draft's root. Drafts that keep failing then shrink."""
        if not self._rested:
            self._denoised_tokens += _PACE * (len(tokens) - self._denoised_tokens)
        if self._favourite:
            self._hits = 0.97 * self._hits + (tokens[0] == self._favourite[0])
            self._promised = 0.97 * self._promised + self._favourite[1]
        matches = self._root_matches
        for token in tokens:
            if (guesses := self._lookup.guesses(matches)) and guesses[0].length >= _COPYING:
                self._copied = 0.995 * self._copied + (token == guesses[0].token)
                self._miscopied = 0.995 * self._miscopied + (token != guesses[0].token)
            matches = self._lookup.after(matches, token)

    @property
    def _copy_probability(self) -> float:
        return self._copied / (self._copied + self._miscopied)

    def _prices(self, budget: Budget, forced: int) -> list[float]:
        """For each row after the first, the tokens that its time would usually deliver.

        Judging a cycle by its own rate instead would cut sure drafts short, and pad out hopeless ones.
        """
        times = [budget.time(rows) for rows in range(forced + 1, max(budget.rows, forced + 1) + 1)]
        between = _BETWEEN_PASSES * budget.time(1)
        usual = self._usual_tokens / (budget.time(round(self._usual_rows)) + between)
        rate = max(usual, 1 / (budget.time(1) + between))  # when the load jumps, what was usual is worse than no draft
        return [rate * (after - before) for before, after in itertools.pairwise(times)]

    def _begin(
        self, pages: Sequence[int], hidden_state: Floats | None, constraint: Constraint, forced: int
    ) -> tuple[Floats | None, Node]:
        """Denoises the block that opens with the first unseen token, and walks through it to the last settled one."""
        anchor = len(self._tokens) - 1 - forced
        self._lookup.advance(self._offset + anchor + 1)
        block = self._denoise(pages, hidden_state, anchor)
        node = Node(self._tokens[anchor], constraint)
        for depth, token in enumerate(self._tokens[anchor + 1 :]):
            self._expand([node], block, depth)
            node = Node(token, constraint, node)
        return block, node

    def _denoise(self, pages: Sequence[int], hidden_state: Floats | None, anchor: int) -> Floats | None:
        denoiser, known = self._denoiser, self._tokens[anchor:]
        if denoiser is None or hidden_state is None or len(known) > denoiser.block:
            return None
        suggested, length = self._lookup.continuation(denoiser.block - 1)
        if length >= _COPYING and self._copy_probability > _SURE_COPY:
            return None
        noisy = [known[0], *suggested]
        return denoiser.denoise(pages, anchor, hidden_state, noisy if noisy[: len(known)] == known else known, length)

    def _expand(self, frontier: list[Node], block: Floats | None, depth: int) -> list[dict[int, float]]:
        """The probabilities of each node's next token: the denoiser's within its block, the context's beyond it."""
        guesses = []
        for node in frontier:
            earlier = node.parent.matches if node.parent else None
            node.matches = self._lookup.matches if earlier is None else self._lookup.after(earlier, node.token)
            guesses.append(self._lookup.guesses(node.matches))
        if self._denoiser is None or block is None or depth >= len(block):
            return [self._from_context(own) for own in guesses]

        before = np.array([node.parent.memory for node in frontier if node.parent]) if depth else None
        memories, probabilities = self._denoiser.refine(
            block[depth], before, [node.token for node in frontier], guesses
        )
        for node, memory in zip(frontier, memories, strict=True):
            node.memory = memory
        return probabilities

    def _from_context(self, guesses: Sequence[Guess]) -> dict[int, float]:
        if guesses and guesses[0].length >= _COPYING and guesses[0].probability < (sure := self._copy_probability):
            scale = (1 - sure) / (1 - guesses[0].probability)
            return {guess.token: guess.probability * scale for guess in guesses} | {guesses[0].token: sure}
        return {guess.token: guess.probability for guess in guesses}

    def _under_sampling(self, probabilities: dict[int, float], position: int) -> dict[int, float]:
        """Weighs the candidates by the very noise that the model's pick will get."""
        if not self._sampling.temperature:
            return probabilities
        key, weight = self._sampling.key(position), min(1.0, self._sampling.temperature)
        odds = {
            token: probability * math.exp(weight * gumbel(key, token)) for token, probability in probabilities.items()
        }
        others = max(1e-9, 1 - sum(probabilities.values())) * math.exp(weight * _MEAN_NOISE)
        total = sum(odds.values()) + others
        return {token: odd / total for token, odd in odds.items()}


def _permitted(probabilities: dict[int, float], constraint: Constraint) -> dict[int, float]:
    """What a grammar rules out makes the rest likelier."""
    if (token := constraint.forced()) is not None:
        return {token: 1.0}
    kept = {token: probability for token, probability in probabilities.items() if constraint.allows(token)}
    if len(kept) == len(probabilities):
        return probabilities
    left = max(1 - sum(probabilities.values()), 1e-6) + sum(kept.values())
    return {token: probability / left for token, probability in kept.items()}


def _worthwhile(nodes: list[Node], prices: Sequence[float]) -> list[Node]:
    """The likeliest nodes, for as long as each is worth its row."""
    nodes.sort(key=lambda node: -node.probability)  # stable, so a parent stays ahead of an equally likely child
    paid = itertools.takewhile(lambda offer: offer[0].probability > offer[1], zip(nodes[1:], prices, strict=False))
    return [nodes[0], *(node for node, _ in paid)]
