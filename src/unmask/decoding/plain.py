"""One token per pass: the baseline that every other causal decoder must equal."""

from collections.abc import Sequence

from unmask.backends.interface import Read, Readout, Segment, causal_rows
from unmask.decoding.decoder import Budget, Decoder, Task

_MOST_PENDING = 24  # a longer run of forced tokens is read like a prompt


class PlainDecoder(Decoder):
    """Tokens that the guide forces are settled at once, and join the next pass as extra rows."""

    cache_kind = "causal"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._picked_at: int | None = None  # what was cached at the last pick
        self.settle_forced()

    @property
    def unread(self) -> int:
        pending = len(self.tokens) - self.cached
        return 0 if self.cached == self._picked_at and pending <= _MOST_PENDING else pending

    @property
    def least_rows(self) -> int:
        return len(self.tokens) - self.cached

    def slots_needed(self, rows: int) -> int:
        return len(self.tokens)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        rows = causal_rows(self.tokens[self.cached : self.cached + budget.rows], self.cached)
        reads = []
        if self.task.score_prompt:
            unscored = range(len(self.prompt_picks), min(len(self.task.prompt) - 1, self.cached + len(rows)))
            reads = [Read(slot - self.cached, score=self.tokens[slot + 1]) for slot in unscored]
        if self.cached + len(rows) == len(self.tokens):
            reads.append(self.guide.steer(Read(len(rows) - 1, self.task.sampling.key(len(self.tokens)))))
        return Segment(pages, rows, reads, self.task.sampling, self.task.top)

    def take(self, segment: Segment, readout: Readout) -> None:
        self.cached += len(segment.rows)
        for read, pick in zip(segment.reads, readout.picks, strict=True):
            assert pick is not None
            if read.score is None:
                self.settle(pick)
                self._end_step()
            else:
                self.prompt_picks.append(pick)

    def _end_step(self) -> None:
        self._picked_at = self.cached
        self.settle_forced()
