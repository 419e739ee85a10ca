"""Fills gaps in given text, on a model that sees both sides of them.

A model fills however many masks it is shown, so each gap's length is searched for first. A pass tries one length
in every gap, with the token after the gap hidden too. A length fits if the model is sure of the gap's places and
still expects that token next. That can be asked of an empty gap as well.

Every pass runs the whole text. So that passes do not multiply with the gaps, those are filled in lanes of a few
neighbours, side by side. The more gaps there are, the dearer a pass is, and so the shorter the lanes.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeVar

from unmask.backends.interface import LogitsRequest, SampledToken, Segment, SegmentOutput
from unmask.decoding.constraint import FINISHED
from unmask.decoding.decoder import Budget, GenerationParams, token_of
from unmask.decoding.diffusion.canvas import Canvas
from unmask.decoding.diffusion.chance import noise_at
from unmask.decoding.diffusion.characters import Characters
from unmask.decoding.diffusion.commit import confidence
from unmask.decoding.diffusion.decoder import DiffusionDecoder
from unmask.decoding.diffusion.settings import Parts
from unmask.families.architecture import Diffusion

_PATIENCE = 6  # lengths that are tried past the best so far
_MAX_GAPS_PER_LANE = 4
_MAX_WORK = 64  # all the gaps, which set a pass's cost, times those in a lane, which set the number of passes

Item = TypeVar("Item")


@dataclass(frozen=True)
class Gap:
    min_tokens: int
    max_tokens: int
    after: Sequence[int]  # the given tokens, up to the next gap
    after_nothing: Sequence[int]  # the same text, as it is tokenised if the gap closes up
    repeats: Collection[int] = ()  # tokens that the gap may not end with, as they would double what follows it


class Cell(NamedTuple):
    token: int
    confidence: float
    filled_in: int  # the pass
    final: bool  # else it may still be revised


class GapState(NamedTuple):
    """The gaps between two passes. It never changes, so another thread may read it."""

    gaps: Sequence[Sequence[Cell | None]]
    sized: bool
    passes: int


class GapCanvas(Canvas):
    """The window is the next block of each lane's open places, however much given text lies between them."""

    def __init__(self, model: Diffusion, before: Sequence[int], gaps: Sequence[Gap], parts: Parts) -> None:
        super().__init__(model, before, parts, sum(gap.max_tokens for gap in gaps))
        self._opened = model.opening is not None
        self._before = before
        self._gaps = gaps
        self.lay_out([gap.min_tokens for gap in gaps])

    def lay_out(self, lengths: Sequence[int]) -> None:
        self.tokens = list(self._before)
        self.masked = set()
        self.spans: list[range] = []
        for gap, length in zip(self._gaps, lengths, strict=True):
            self.spans.append(range(len(self.tokens), len(self.tokens) + length))
            self._extend(self.spans[-1].stop)
            self.tokens += gap.after if length else gap.after_nothing
        self.stretch = range(len(self.tokens))
        self.gap_at = {at: index for index, span in enumerate(self.spans) for at in span}

        per_lane = max(1, min(_MAX_GAPS_PER_LANE, _MAX_WORK // len(self.spans)))
        lanes = ([at for span in spans for at in span] for spans in _pieces(self.spans, per_lane))
        blocks = (_pieces(lane, self._parts.block_length) for lane in lanes)
        self._rounds = [list(filter(None, own)) for own in itertools.zip_longest(*blocks)]  # lanes end unevenly
        self._ahead = [at for blocks in self._rounds for block in blocks for at in block]
        self.cursor = self._ahead[0] if self._ahead else len(self.tokens)

    def move_window(self) -> None:
        self.blocks = next((blocks for blocks in self._rounds if any(self.cursor in block for block in blocks)), ())
        self.window = [at for block in self.blocks for at in block]

    def advance(self) -> None:
        del self._ahead[0]
        self.cursor = self._ahead[0] if self._ahead else len(self.tokens)

    def horizon(self, place: int) -> int:
        return 1 if self._opened and place == 0 else self.stretch.stop

    def ahead(self) -> Sequence[int]:
        return self._ahead


def _pieces(items: Sequence[Item], length: int) -> list[Sequence[Item]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


def _log_prior(length: int) -> float:
    """Mildly for short gaps. Fitted to RoBERTa on words cut from sentences."""
    return -0.3 * math.log(max(length, 1))


class _Search:
    """For one gap's length, from the shortest up."""

    def __init__(self, gap: Gap) -> None:
        self._max_length = gap.max_tokens
        self._best = (-math.inf, gap.min_tokens)
        self.length = gap.min_tokens  # the one to try, and at last the one that was found
        self.open = gap.min_tokens < gap.max_tokens

    def tried(self, fit: float) -> None:
        fit += _log_prior(self.length)
        if fit > self._best[0]:
            self._best = (fit, self.length)
        best_fit, best = self._best
        can_win = _log_prior(self.length + 1) > best_fit  # no fit is above zero
        self.open = can_win and self.length < min(self._max_length, best + _PATIENCE)
        self.length = self.length + 1 if self.open else best


class GapDecoder(DiffusionDecoder):
    """Its answer is the gaps' tokens, window by window. `params.prompt` holds all the given ones."""

    canvas: GapCanvas

    def __init__(
        self,
        params: GenerationParams,
        model: Diffusion,
        parts: Parts,
        before: Sequence[int],
        gaps: Sequence[Gap],
        banned: Collection[int],
        characters: Characters | None,
    ) -> None:
        super().__init__(params, model, parts, GapCanvas(model, before, gaps, parts))
        self._gaps = gaps
        self._characters = characters
        self._searches = [_Search(gap) for gap in gaps]
        self._banned = dict.fromkeys(banned, -math.inf)
        self._cells: dict[int, Cell] = {}
        self._passes = 0
        self._publish()

    @property
    def sizing(self) -> bool:
        return any(search.open for search in self._searches)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        if not self.sizing:
            return super().plan(pages, budget)
        canvas = self.canvas
        logits_requests = []
        tokens = canvas.tokens.copy()
        for _, span, follower in self._trials():
            logits_requests += [self._process(LogitsRequest(self._row_for(at))) for at in span]
            if follower is not None:
                logits_requests.append(LogitsRequest(self._row_for(span.stop), score=follower))
                tokens[span.stop] = canvas.mask
        noise = noise_at(tokens.count(canvas.mask) / len(tokens))
        return Segment(pages, canvas.rows(canvas.stretch, tokens), logits_requests, noise=noise)

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        self._passes += 1
        if self.sizing:
            self._take_trials(output)
        else:
            super().take(segment, output)
        if not self.sizing and not self.canvas.ahead():
            self.constraint = FINISHED
        self._publish()

    def _restrict(self, asked: LogitsRequest, place: int) -> LogitsRequest:
        canvas = self.canvas
        index = canvas.gap_at[place]
        span = canvas.spans[index]
        if place == span[-1]:
            asked = asked._replace(bias={**(asked.bias or {}), **dict.fromkeys(self._gaps[index].repeats, -math.inf)})
        if self._characters and place == self._first_mask(span):
            room = len(list(itertools.takewhile(canvas.masked.__contains__, range(place + 1, span.stop))))
            asked = asked._replace(allowed=self._characters.allowed_after(canvas.tokens[span.start : place], room))
        return asked

    def _take_denoising(self, samples: dict[int, SampledToken], alone: bool) -> None:
        super()._take_denoising({at: samples[at] for at in samples if self._keeps_characters(at, samples)}, alone)

    def _keeps_characters(self, place: int, samples: dict[int, SampledToken]) -> bool:
        """A character's pieces are written from the left, while the rest of their gap waits, and never revised."""
        if not self._characters:
            return True
        canvas = self.canvas
        first = self._first_mask(canvas.spans[canvas.gap_at[place]])
        if place == first:
            return True
        beside = samples[first].token if first in samples else canvas.mask
        return all(map(self._characters.is_whole, (samples[place].token, canvas.tokens[place], beside)))

    def _due(self, places: Sequence[int]) -> list[int]:
        """Whether a place may be written depends on the candidate for its gap's first mask, so all are read."""
        super()._due(places)
        return list(places)

    def _first_mask(self, span: range) -> int | None:
        return next((at for at in span if at in self.canvas.masked), None)

    def _choose(self, candidates: dict[int, SampledToken], places: int) -> list[int]:
        chosen = []
        for block in self.canvas.blocks:
            chosen += super()._choose({at: candidates[at] for at in block if at in candidates}, len(block))
        return chosen

    def _commit(self, samples: dict[int, SampledToken]) -> None:
        super()._commit(samples)
        for at, sample in samples.items():
            self._cells[at] = Cell(sample.token, confidence(sample), self._passes, final=not self._revises())

    def _settle_one(self) -> None:
        self._cells[self.canvas.cursor] = self._cells[self.canvas.cursor]._replace(final=True)
        super()._settle_one()

    def _publish(self) -> None:
        gaps = [[self._cells.get(at) for at in span] for span in self.canvas.spans]
        self.state = GapState(gaps, not self.sizing, self._passes)

    def _process(self, wanted: LogitsRequest) -> LogitsRequest:
        wanted = super()._process(wanted)
        return wanted._replace(bias={**(wanted.bias or {}), **self._banned})

    def _trials(self) -> list[tuple[_Search, range, int | None]]:
        """The gaps whose length is open, each with the given token that follows it."""
        canvas = self.canvas
        return [
            (search, span, None if span.stop in canvas.masked else canvas.tokens[span.stop])
            for search, span in zip(self._searches, canvas.spans, strict=True)
            if search.open
        ]

    def _take_trials(self, output: SegmentOutput) -> None:
        samples = (sample for sample in output.samples if sample and token_of(sample) >= 0)
        for search, span, follower in self._trials():
            fit = fmean([next(samples).logprob for _ in span] or [0.0])
            if follower is not None:
                fit += next(samples).scored or 0.0
            search.tried(fit)
        self.canvas.lay_out([search.length for search in self._searches])
        self._move_window()
