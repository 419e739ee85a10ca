"""A model of both kinds drafts as a diffusion denoiser, and checks the draft as an autoregressive model."""

import math
from collections.abc import Sequence

from unmask.backends.guesses import blended
from unmask.backends.interface import Backend, Guess, LogitsRequest, Segment, SegmentOutput, block_rows
from unmask.decoding.decoder import Budget, GenerationParams, Place
from unmask.decoding.speculative.decoder import VerifiedDecoder
from unmask.decoding.speculative.drafter import Drafter, DraftRequest, DraftState
from unmask.decoding.speculative.tree import PACE, Distribution, Node

_CANDIDATES = 8  # for each slot


class SelfDrafter(Drafter):
    """Its drafting is a pass of the model itself, which `SelfVerifiedDecoder` puts into the engine's batch."""

    description = "drafting with the model's own denoising"

    def __init__(self, mask: int, block: int) -> None:
        self.mask = mask
        self.lookahead = block

    def start(self, params: GenerationParams, tokens: Sequence[int]) -> DraftState:
        return _DenoisedBlock(params, tokens)


class _DenoisedBlock(DraftState):
    slots: Sequence[Distribution] = ()  # of the tokens after the block's first

    def _predict(self, nodes: list[Node], guesses: list[list[Guess]], depth: int) -> list[Distribution]:
        matched = super()._predict(nodes, guesses, depth)
        if depth >= len(self.slots):
            return matched
        return blended(self.slots[depth], [[Guess(token, 0, share) for token, share in own.items()] for own in matched])


class SelfVerifiedDecoder(VerifiedDecoder):
    """Drafting takes a whole pass, so it is done only while recent drafts have paid for one."""

    _state: _DenoisedBlock

    def __init__(self, params: GenerationParams, backend: Backend, drafter: SelfDrafter) -> None:
        super().__init__(params, backend, drafter)
        self._mask = drafter.mask
        self._block = drafter.lookahead
        self._masks = 0  # in the planned pass
        self._expected = float(self._block)  # tokens from drafting and checking once

    def draft_request(self, pages: Sequence[int], budget: Budget) -> DraftRequest | None:
        request = super().draft_request(pages, budget)
        denoises = request is not None and not self._state.slots and self._pays(budget)
        self._masks = max(0, self._block - (len(self.tokens) - self.cached)) if denoises else 0
        return None if self._masks else request

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        if not self._masks:
            return super().plan(pages, budget)
        rows = block_rows(self.tokens[self.cached :] + [self._mask] * self._masks, self.cached)
        return Segment(pages, rows, [LogitsRequest(row) for row in range(1, len(rows))], top=_CANDIDATES, adapted=True)

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        if self._masks:
            samples = filter(None, output.samples)
            self._state.slots = [{token: math.exp(logprob) for token, logprob in sample.top} for sample in samples]
            return
        before = len(self.tokens)
        super().take(segment, output)
        if self._state.slots:
            self._expected += PACE * (len(self.tokens) - before - self._expected)
        else:  # the text may have become easier
            self._expected += 0.01 * (self._block - self._expected)
        self._state.slots = ()

    def draft(self) -> list[Place]:
        return [Place(None)] * min(self._masks, self.end - len(self.tokens)) or super().draft()

    def _pays(self, budget: Budget) -> bool:
        tokens = min(self._expected, self.end - len(self.tokens))
        return tokens * budget.time(1) > budget.time(self._block) + budget.time(math.ceil(tokens))
