"""A model of both kinds drafts as a diffusion denoiser, and checks the draft as an autoregressive model."""

import math
from collections.abc import Sequence

from unmask.backends.guesses import blended
from unmask.backends.interface import Backend, Guess, LogitsRequest, Segment, SegmentOutput, block_rows
from unmask.decoding.decoder import Budget, GenerationParams, Place
from unmask.decoding.speculative.decoder import VerifiedDecoder
from unmask.decoding.speculative.tree import Drafter, Node
from unmask.storage import Floats

_CANDIDATES = 8  # for each slot


class _SlotDrafter(Drafter):
    slots: Sequence[dict[int, float]] = ()  # the probabilities of the tokens after the block's first

    def _expand(self, frontier: list[Node], block: Floats | None, depth: int) -> list[dict[int, float]]:
        matched = super()._expand(frontier, block, depth)
        if depth >= len(self.slots):
            return matched
        return blended(
            self.slots[depth], [[Guess(token, 0, probability) for token, probability in own.items()] for own in matched]
        )


class SelfVerifiedDecoder(VerifiedDecoder):
    """Drafting takes a whole pass, so it is done only while recent drafts have paid for one."""

    _drafter: _SlotDrafter

    def __init__(self, params: GenerationParams, backend: Backend, mask: int, block: int) -> None:
        super().__init__(params, backend)
        self._drafter = _SlotDrafter(self.tokens, params.sampling, None, params.prediction)
        self._mask = mask
        self._block = block
        self._masks = 0  # in the planned pass
        self._expected = float(block)  # tokens from drafting and checking once

    def slots_needed(self, rows: int) -> int:
        return len(self.tokens) + max(rows, self._block)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        known = self.tokens[self.cached :]
        self._masks = 0
        if self.prefill_left or self._drafter.slots or len(known) >= self._block or not self._pays(budget):
            return super().plan(pages, budget)
        self._masks = self._block - len(known)
        rows = block_rows(known + [self._mask] * self._masks, self.cached)
        return Segment(pages, rows, [LogitsRequest(row) for row in range(1, len(rows))], top=_CANDIDATES, adapted=True)

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        if self._masks:
            samples = filter(None, output.samples)
            self._drafter.slots = [{token: math.exp(logprob) for token, logprob in sample.top} for sample in samples]
            return
        before = len(self.tokens)
        super().take(segment, output)
        if self._drafter.slots:
            self._expected += 0.15 * (len(self.tokens) - before - self._expected)
        else:  # the text may have become easier
            self._expected += 0.01 * (self._block - self._expected)
        self._drafter.slots = ()

    def draft(self) -> list[Place]:
        return [Place(None)] * min(self._masks, self.end - len(self.tokens)) or super().draft()

    def _pays(self, budget: Budget) -> bool:
        tokens = min(self._expected, self.end - len(self.tokens))
        return tokens * budget.time(1) > budget.time(self._block) + budget.time(math.ceil(tokens))
