"""When the draft model runs, for how many passes, and how its word is weighed against the context's."""

import functools
from collections.abc import Generator, Sequence

from unmask.backends.interface import Guess, Segment, SegmentOutput
from unmask.decoding.decoder import Budget, GenerationParams
from unmask.decoding.speculative.draft_model.seams import HALF_A_CHARACTER, LOOK_BACK, TextEnd
from unmask.decoding.speculative.draft_model.search import WIDTH, Candidate, Path, Search
from unmask.decoding.speculative.draft_model.sequence import DraftModel, DraftSequence
from unmask.decoding.speculative.drafter import Drafter, DraftRequest, DraftState
from unmask.decoding.speculative.tree import PACE, USUAL_BEST_CHILD, Distribution, Node, Tree, net_worth
from unmask.loading.tokenizer import Tokenizer

Passes = Generator[Segment, SegmentOutput, None]  # one request's share of the draft model's passes in a step

_PREFILL_TIME = 4.0  # that a step may give to reading prompts, in the large model's sweeps
_MAX_PREFILL_ROWS = 512
_MAX_BEHIND = 24  # tokens that a search reads in its first pass. More are read like a prompt
_USUAL_ROWS = 4  # of one request in a pass of the draft model
_GUESS_ROWS = 12
_LONGEST_REST = 12  # cycles, after which it gets another try
_COPY_WEIGHT = 0.05  # of the context's guess, for each token of its match
_MAX_COPY_WEIGHT = 0.85


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel, name: str, tokenizer: Tokenizer) -> None:
        """`tokenizer` is the large model's."""
        self.model = model
        self.description = f"with the draft model {name}" + " and its denoiser" * bool(model.drafter.hidden_layers)
        self._tokenizer = tokenizer

    def start(self, params: GenerationParams, tokens: Sequence[int]) -> DraftState:
        return ModelState(params, tokens, self.model, self._tokenizer)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Tree]:
        """The requests' searches go in step, and share each pass."""
        running: dict[Passes, SegmentOutput | None] = {
            request.state.passes(request, len(requests)): None
            for request in requests
            if isinstance(request.state, ModelState)
        }
        while planned := {own: segment for own, output in running.items() if (segment := _resume(own, output))}:
            running = dict(zip(planned, self.model.backend.run(list(planned.values())), strict=True))
        return super().propose(requests)

    def empty_pages(self, pages: Sequence[int]) -> None:
        own = self.model.pool.shrink()
        self.model.backend.empty_pages(own)
        self.model.drafter.empty_pages(own)


def _resume(passes: Passes, output: SegmentOutput | None) -> Segment | None:
    try:
        return next(passes) if output is None else passes.send(output)
    except StopIteration:
        return None


class ModelState(DraftState):
    def __init__(
        self, params: GenerationParams, tokens: Sequence[int], model: DraftModel, tokenizer: Tokenizer
    ) -> None:
        super().__init__(params, tokens)
        self._model = model
        self._tokenizer = tokenizer
        self._sequence = DraftSequence(model, params, params.draft_prompt or self._prompt_as_text())
        self._retold = len(params.prompt)  # how many of `tokens` the sequence has
        self._search: Search | None = None
        self._distributions: dict[Path, Distribution] = {}
        self._paths: dict[Node, Path] = {}
        self._forced = 0
        self._spent = 0.0  # on this cycle, relative to a pass of one row. Zero if the draft model sat it out
        self._speedup = 1.5  # over plain decoding, of the latest cycles with the draft model
        self._rested = 0

    def passes(self, request: DraftRequest, sharing: int) -> Passes:
        """`sharing` requests may be in each pass."""
        self._distributions = {}
        self._spent = 0.0
        sequence = self._sequence
        model = self._model

        @functools.cache
        def own_time(rows: int) -> float:
            return model.backend.cost(rows * sharing, len(sequence.tokens), sharing)

        pass_time = model.price * own_time(_USUAL_ROWS)
        self.context.advance(len(self.tokens) - request.forced)
        if self._rests(request, pass_time) or not self._catch_up():
            return
        if sequence.prefill_left > _MAX_BEHIND:
            rows = min(_PREFILL_TIME / (model.price * model.backend.cost.row), _MAX_PREFILL_ROWS) / sharing
            segment = sequence.plan_prefill(max(_MAX_BEHIND, round(rows)))
            sequence.take_prefill(len(segment.rows), (yield segment))
        if sequence.prefill_left > _MAX_BEHIND:
            return

        search = Search(sequence, TextEnd(self._tokenizer, self.tokens), request, Budget(_GUESS_ROWS, own_time))
        prices = self.grower.prices(request.budget, request.forced)
        price_of_time = self.grower.rate(request.budget) * model.price
        pass_prices = [price_of_time * own_time(rows) for rows in range(1, WIDTH + 1)]
        frontier = search.frontier()
        while frontier:
            segment = search.plan(frontier)
            search.take(segment, (yield segment))
            self._spent += model.price * own_time(len(segment.rows)) / request.budget.time(1)
            frontier = _worth_expanding(search, prices, pass_prices)
        self._search = search
        self._distributions = search.distributions()

    def grow(self, request: DraftRequest) -> Tree:
        self.grower.drafting_time += PACE * (self._spent - self.grower.drafting_time)
        tree = super().grow(request)
        if self._spent:
            self._spent += request.budget.time(request.forced + len(tree)) / request.budget.time(1)
        return tree

    def update(self, accepted: Sequence[int]) -> None:
        super().update(accepted)
        self._rested = 0 if self._spent else self._rested + 1
        if self._spent:
            self._speedup += PACE * (len(accepted) / self._spent - self._speedup)

    def release(self) -> None:
        self._search = None
        self._sequence.release()

    def _prompt_as_text(self) -> list[int]:
        """Where the two templates share control tokens, those carry over."""
        recent = self.params.prompt[-2 * self._model.window :]
        return self._model.tokenizer.encode(self._tokenizer.decode(recent, controls=True))

    def _rests(self, request: DraftRequest, pass_time: float) -> bool:
        too_dear = request.budget.time(2) + pass_time > 1.7 * request.budget.time(1)
        failing = self._speedup < 1 and self._rested < _LONGEST_REST
        return too_dear or failing or self.context.is_sure or not request.max_depth

    def _catch_up(self) -> bool:
        """Gives the sequence the text that has been settled since. False if no search can start from there."""
        retold = self.tokens[max(0, self._retold - LOOK_BACK) : self._retold]
        text = TextEnd(self._tokenizer, retold).text_of(self.tokens[self._retold :])
        if text.endswith(HALF_A_CHARACTER):
            return False
        self._retold = len(self.tokens)
        self._sequence.extend(text)
        search = self._search
        self._search = None
        if len(self._sequence.tokens) < 3:
            return False
        if not self._sequence.reserve():
            self._sequence.release()
            return False
        if search:
            search.hand_over()
        return True

    def _begin(self, request: DraftRequest, anchor: int) -> None:
        self._forced = request.forced
        self._paths.clear()

    def _predict(self, nodes: list[Node], guesses: list[list[Guess]], depth: int) -> list[Distribution]:
        copied = super()._predict(nodes, guesses, depth)
        if depth < self._forced:
            return copied
        for node in nodes:
            self._paths[node] = (*self._paths[node.parent], node.token) if node.parent in self._paths else ()
        drafted = (self._distributions.get(self._paths[node], {}) for node in nodes)
        return list(map(_mixed, drafted, copied, guesses))


def _worth_expanding(search: Search, prices: Sequence[float], pass_prices: Sequence[float]) -> list[Candidate]:
    """As many of the likeliest candidates as would better the tree by more than a pass with them costs."""
    frontier = search.frontier()
    known = search.probabilities()
    hoped = [USUAL_BEST_CHILD * candidate.priority for candidate in frontier]
    now = net_worth(known, prices)
    gains = [0.0] + [
        net_worth(known + hoped[:count], prices) - now - pass_prices[count - 1] for count in range(1, len(frontier) + 1)
    ]
    return frontier[: gains.index(max(gains))]


def _mixed(drafted: Distribution, copied: Distribution, guesses: Sequence[Guess]) -> Distribution:
    """The context gets a share by the length of its match, and whatever the draft model leaves unnamed."""
    if not drafted or not guesses:
        return drafted or copied
    weight = min(_MAX_COPY_WEIGHT, _COPY_WEIGHT * guesses[0].length)
    unnamed = max(0.0, 1 - sum(drafted.values()))
    scale = weight / sum(copied.values()) + (1 - weight) * unnamed
    mixed = {token: (1 - weight) * share for token, share in drafted.items()}
    return mixed | {token: mixed.get(token, 0.0) + scale * share for token, share in copied.items()}
