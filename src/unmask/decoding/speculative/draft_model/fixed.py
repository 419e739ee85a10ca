"""A draft model on the model's own device drafts a tree of fixed shape, and the host translates it once."""

import math
from collections.abc import Sequence

from unmask.backends.beams import BeamSearch, Branch
from unmask.backends.interface import Segment, causal_rows
from unmask.decoding.decoder import GenerationParams
from unmask.decoding.speculative.draft_model.drafter import ModelDrafter, ModelState
from unmask.decoding.speculative.draft_model.seams import TextEnd
from unmask.decoding.speculative.draft_model.search import NEGLIGIBLE, SHARPNESS, Candidate, Search
from unmask.decoding.speculative.drafter import Drafter, DraftRequest, DraftState
from unmask.decoding.speculative.tree import USUAL_BEST_CHILD, Tree

_MAX_DEPTH = 8


class FixedDrafter(ModelDrafter):
    def start(self, params: GenerationParams, tokens: Sequence[int]) -> DraftState:
        return _FixedState(params, tokens, self.model, self._tokenizer)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Tree]:
        backend = self.model.backend
        assert isinstance(backend, BeamSearch)
        planned = [
            (request.state, request, segment)
            for request in requests
            if isinstance(request.state, _FixedState) and (segment := request.state.plan(request))
        ]
        depth = best_depth(self.model.price)
        for first in range(0, len(planned), backend.most_beams):
            batch = planned[first : first + backend.most_beams]
            trees = backend.search([segment for *_, segment in batch], depth, 1 / SHARPNESS)
            for (state, request, _), branches in zip(batch, trees, strict=True):
                state.take(request, branches, depth)
        return Drafter.propose(self, requests)


def best_depth(price: float) -> int:
    """The most tokens for the time, if each of the draft model's passes takes `price` of the large one's."""

    def rate(depth: int) -> float:
        return sum(USUAL_BEST_CHILD**level for level in range(depth + 1)) / (1 + depth * price)

    return max(range(1, _MAX_DEPTH + 1), key=rate)


class _FixedState(ModelState):
    def plan(self, request: DraftRequest) -> Segment | None:
        """All that the draft model has not read, since rows are cheap on a device. None if it sits this cycle out."""
        self._distributions = {}
        self._spent = 0.0
        self.context.advance(len(self.tokens) - request.forced)
        if self._rests(request, self._model.price) or not self._catch_up():
            return None
        sequence = self._sequence
        return Segment(sequence.pages, causal_rows(sequence.tokens[sequence.cached :], sequence.cached), [])

    def take(self, request: DraftRequest, branches: Sequence[Branch], depth: int) -> None:
        self._sequence.cached = len(self._sequence.tokens) - 1
        self._spent = depth * self._model.price / request.budget.time(1)
        search = _FinishedSearch(self._sequence, TextEnd(self._tokenizer, self.tokens), request, request.budget)
        search.adopt(branches)
        self._distributions = search.distributions()


class _FinishedSearch(Search):
    def adopt(self, branches: Sequence[Branch]) -> None:
        """Leaves out the unlikely ones, and those that the large model cannot write."""
        self._last.probability = 1.0
        candidates: dict[int, Candidate] = {-1: self._last}
        for index, (parent, token, logprob) in enumerate(branches):
            if parent not in candidates or not math.exp(logprob) > NEGLIGIBLE:
                continue
            if (translated := self._translate((*candidates[parent].path, token))) is not None:
                candidates[index] = child = self._child(candidates[parent], token)
                child.translated = translated
                child.probability = math.exp(logprob)
