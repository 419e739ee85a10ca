"""A model's own multi-token head drafts. It is autoregressive: each depth of the tree takes another step of it."""

from collections.abc import Sequence

import numpy as np

from unmask.backends.guesses import Ranking, blended
from unmask.backends.interface import Guess, Row, Segment, causal_rows
from unmask.backends.multi_token import MultiTokenHead
from unmask.decoding.decoder import GenerationParams
from unmask.decoding.speculative.drafter import Drafter, DraftRequest, DraftState
from unmask.decoding.speculative.tree import PACE, USUAL_BEST_CHILD, Distribution, Node
from unmask.storage import Floats

_MAX_ROWS = 24  # of the head's, for one tree
_LONGEST_REST = 5  # cycles, after which it gets another try


class MultiTokenDrafter(Drafter):
    def __init__(self, head: MultiTokenHead, name: str, last_layer: int, price: float) -> None:
        """`price` is the time of one of its steps, relative to a pass of one row."""
        self.head = head
        self.description = f"with {name}"
        self.hidden_layers = (last_layer,)
        self.keeps_keys = head.keeps_keys
        self.lookahead = _MAX_ROWS * head.keeps_keys
        self.price = price

    def start(self, params: GenerationParams, tokens: Sequence[int]) -> DraftState:
        return _Stepping(params, tokens, self)

    def copy_page(self, source: int, target: int) -> None:
        self.head.copy_page(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self.head.empty_pages(pages)


class _Onlookers(Segment):
    """Rows that stand just past what the model has seen, and add nothing to it."""

    def window_ends(self) -> list[int]:
        return [row.kv_len for row in self.rows]


class _Stepping(DraftState):
    def __init__(self, params: GenerationParams, tokens: Sequence[int], drafter: MultiTokenDrafter) -> None:
        super().__init__(params, tokens)
        self._head = drafter.head
        self._price = drafter.price
        self._observed: tuple[int, Floats] | None = None  # the last slot that the model ran, and its state there
        self._usual_tokens = 2.0  # that a cycle delivers when the head drafts
        self._rested = 0  # cycles since it last did
        self._request: DraftRequest | None = None  # set while it may take steps
        self._paths: dict[Node, tuple[Row, Floats]] = {}  # each node's row, and the state after it
        self._steps = 0

    def update(self, accepted: Sequence[int]) -> None:
        super().update(accepted)
        self.grower.drafting_time += PACE * (self._steps * self._price - self.grower.drafting_time)
        if self._steps:
            self._usual_tokens += PACE * (len(accepted) - self._usual_tokens)
        self._rested = 0 if self._steps else self._rested + 1

    def observe(self, pages: Sequence[int], start: int, hidden_states: Floats) -> None:
        if following := self.tokens[start + 1 : start + 1 + len(hidden_states)]:
            segment = Segment(pages, causal_rows(following, start), [])
            state = self._head.observe(segment, hidden_states[: len(following), 0])
            self._observed = (start + len(following) - 1, state)

    def release(self) -> None:
        self._observed = None

    def _begin(self, request: DraftRequest, anchor: int) -> None:
        # Its steps are not batched, which is a loss under load, and while its drafts keep failing.
        crowded = request.budget.time(3) > 1.45 * request.budget.time(1)
        failing = self._usual_tokens < 1 + self._price and self._rested < _LONGEST_REST
        ready = self._observed is not None and self._observed[0] == anchor - 1
        self._request = request if ready and not (crowded or failing or self.context.is_sure) else None
        self._paths.clear()
        self._steps = 0

    def _predict(self, nodes: list[Node], guesses: list[list[Guess]], depth: int) -> list[Distribution]:
        """The head's while a step is worth its time, and the context's beyond."""
        request = self._request
        if request is None or len(self._paths) + len(nodes) > _MAX_ROWS or not self._pays(request, nodes, depth):
            self._request = None
            return super()._predict(nodes, guesses, depth)
        if not (rankings := self._step(request, nodes, ranked=depth >= request.forced)):  # the next token is known
            return super()._predict(nodes, guesses, depth)
        self._steps += 1
        return [blended(own, [matches])[0] for own, matches in zip(rankings, guesses, strict=True)]

    def _pays(self, request: DraftRequest, nodes: list[Node], depth: int) -> bool:
        expected = USUAL_BEST_CHILD * sum(node.probability for node in nodes)
        return depth <= request.forced or expected > self._price * self.grower.rate(request.budget)

    def _step(self, request: DraftRequest, nodes: list[Node], ranked: bool) -> Ranking:
        assert self._observed is not None
        start, observed = self._observed
        root = (Row(0, start - 1, start, start), observed)
        parents = [self._paths[node.parent] if node.parent else root for node in nodes]
        if self._head.keeps_keys:  # the rows make a tree of their own, from the last slot that was observed
            rows = [
                Row(node.token, parent.position + 1, start + index, start, parent.tree_mask | 1 << index)
                for index, (node, (parent, _)) in enumerate(zip(nodes, parents, strict=True), len(self._paths))
            ]
        else:  # each knows its path only by its state
            rows = [Row(node.token, start + 1, start, start + 1) for node in nodes]
        pages = request.pages[: len(request.window_pages)] if request.window_pages else request.pages
        segment = (Segment if self._head.keeps_keys else _Onlookers)(pages, rows, [], window_pages=request.window_pages)
        states, rankings = self._head.step(segment, np.array([state for _, state in parents]), ranked)
        self._paths.update(zip(nodes, zip(rows, states, strict=True), strict=True))
        return rankings
