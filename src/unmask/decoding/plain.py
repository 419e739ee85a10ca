"""One token per pass: the baseline that every other causal decoder must equal."""

from collections.abc import Sequence

from unmask.backends.interface import Read, Readout, Sampling, Segment, causal_rows
from unmask.decoding.decoder import Budget, Decoder, token_of


class PlainDecoder(Decoder):
    cache_kind = "causal"

    def __init__(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling) -> None:
        super().__init__(prompt, max_tokens)
        self.sampling = sampling
        self._prompt_length = len(prompt)

    @property
    def unread(self) -> int:
        answering = len(self.tokens) > self._prompt_length and self.cached == len(self.tokens) - 1
        return 0 if answering else len(self.tokens) - self.cached

    def slots_needed(self, rows: int) -> int:
        return len(self.tokens)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        rows = causal_rows(self.tokens[self.cached : self.cached + budget.rows], self.cached)
        caught_up = self.cached + len(rows) == len(self.tokens)
        reads = [Read(len(rows) - 1, self.sampling.key(len(self.tokens)))] if caught_up else []
        return Segment(pages, rows, reads, self.sampling)

    def take(self, segment: Segment, readout: Readout) -> None:
        self.tokens += [token_of(pick) for pick in readout.picks if pick]
        self.cached += len(segment.rows)
