"""One token per pass: the baseline that every other causal decoder must equal."""

from collections.abc import Sequence

from unmask.backends.interface import LogitsRequest, Segment, SegmentOutput, causal_rows
from unmask.decoding.decoder import Budget, Decoder, GenerationParams

_MAX_PENDING = 24  # a longer run of forced tokens is read like a prompt


class PlainDecoder(Decoder):
    """Tokens that the constraint forces are settled at once, and join the next pass as extra rows."""

    cache_kind = "causal"

    def __init__(self, params: GenerationParams) -> None:
        super().__init__(params)
        self._picked_at: int | None = None  # what was cached at the last pick
        self.settle_forced()

    @property
    def prefill_left(self) -> int:
        pending = len(self.tokens) - self.cached
        return 0 if self.cached == self._picked_at and pending <= _MAX_PENDING else pending

    @property
    def min_rows(self) -> int:
        return len(self.tokens) - self.cached

    def slots_needed(self, rows: int) -> int:
        return len(self.tokens)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        rows = causal_rows(self.tokens[self.cached : self.cached + budget.rows], self.cached)
        logits_requests = []
        if self.params.score_prompt:
            unscored = range(len(self.prompt_scores), min(len(self.params.prompt) - 1, self.cached + len(rows)))
            logits_requests = [LogitsRequest(slot - self.cached, score=self.tokens[slot + 1]) for slot in unscored]
        if self.cached + len(rows) == len(self.tokens):
            logits_requests.append(
                self.constraint.apply(LogitsRequest(len(rows) - 1, self.params.sampling.key(len(self.tokens))))
            )
        return Segment(pages, rows, logits_requests, self.params.sampling, self.params.top)

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        self.cached += len(segment.rows)
        for wanted, sample in zip(segment.logits_requests, output.samples, strict=True):
            assert sample is not None
            if wanted.score is None:
                self.settle(sample)
                self._end_step()
            else:
                self.prompt_scores.append(sample)

    def _end_step(self) -> None:
        self._picked_at = self.cached
        self.settle_forced()
