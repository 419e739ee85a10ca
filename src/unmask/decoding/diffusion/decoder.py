"""Denoises a window of masks over several passes, settles it from the left, and moves on.

A pass does one of three things. It reads finished text into the cache; or it rebuilds an approximate cache whose
pages were taken away; or it denoises, taking along any finished text that the cache still lacks.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from unmask._core import gumbel
from unmask.backends.interface import MASK_LOGIT, LogitsRequest, SampledToken, Segment, SegmentOutput
from unmask.decoding.decoder import Budget, Decoder, GenerationParams, Place, token_of
from unmask.decoding.diffusion.canvas import Canvas
from unmask.decoding.diffusion.chance import Step, noise_at
from unmask.decoding.diffusion.commit import committed, confidence, counts
from unmask.decoding.diffusion.settings import Parts
from unmask.families.architecture import Diffusion

_CHANCE_STEPS = 128  # as in the references' configs
_MAX_LOG_SCORE = 80.0


class DiffusionDecoder(Decoder):
    """Under an approximate cache, `cached` covers the stale slots too, and so shows whether they are still there."""

    def __init__(self, params: GenerationParams, model: Diffusion, parts: Parts, canvas: Canvas) -> None:
        super().__init__(params)
        self.end = min(self.end, len(self.tokens) + canvas.room)
        self.cache_kind = None if parts.cache == "none" else canvas.cache_kind
        self.canvas = canvas
        self._model = model
        self._parts = parts
        self._sampling = params.sampling
        if params.sampling.temperature:
            top_p = params.sampling.top_p if "top_p" in params.given else parts.top_p
            own = None if "temperature" in params.given else parts.temperature
            temperature = own or params.sampling.temperature
            self._sampling = replace(params.sampling, temperature=temperature, top_p=top_p, shaped=parts.shaped)
        self._drafts: dict[int, SampledToken] = {}  # committed, but not settled
        self._wanted_mask: set[int] = set()  # places where the model's candidate has been the mask itself
        self._places: Sequence[int] = ()  # whose logits the planned pass gives
        self._constrained = False  # whether the constraint rules tokens out at the cursor
        self._refreshed_from: list[int] | None = None  # the canvas whose keys and values the approximate cache holds
        self._step = 0  # passes over this window
        self._editing_steps = 0  # those since it has had no masks
        canvas.move_window()
        self._settle()
        self._caught_up_at = canvas.stretch.start  # with less than this in the cache, it is reading a prompt

    @property
    def prefill_left(self) -> int:
        reading = self._parts.cache != "none" and self.cached < self._caught_up_at
        return self.canvas.stretch.start - self.cached if reading else 0

    @property
    def min_rows(self) -> int:
        return len(self._span())

    @property
    def cache_keys(self) -> Sequence[int]:
        return self.canvas.cache_keys()

    def slots_needed(self, rows: int) -> int:
        return self.canvas.stretch.stop

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        canvas = self.canvas
        start = canvas.stretch.start
        self._places = ()
        if self.prefill_left or self._opens_block():
            stop = min(canvas.horizon(self.cached + budget.rows - 1), start) if self.prefill_left else start
            return self._plan_reading(pages, range(self.cached, stop))
        if self._refreshed_from and self.cached <= start:
            return Segment(pages, canvas.rows(canvas.stretch, self._refreshed_from), [])
        return self._plan_denoising(pages, self._span())

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        samples = {at: sample for at, sample in zip(self._places, output.samples, strict=True) if sample}
        canvas = self.canvas
        end = segment.rows[-1].slot + 1
        if self._parts.cache != "none":
            self.cached = max(self.cached, min(end, canvas.stretch.start) if self._parts.cache == "exact" else end)
        if not samples:
            return
        self._caught_up_at = canvas.stretch.start
        if end <= canvas.stretch.start:
            self._commit(samples)
            self._settle_one()
            self._settle()
            return
        refreshes = self._parts.cache in ("prefix", "dual") and self._is_refresh()
        if refreshes:
            self._refreshed_from = canvas.tokens.copy()
        self._take_denoising(samples, alone=refreshes and self._parts.lone_opening)

    def draft(self) -> list[Place]:
        samples = map(self._drafts.get, self.canvas.ahead()[: self.end - len(self.tokens)])
        return [
            Place(sample.token, confidence(sample), not self._revises()) if sample else Place(None)
            for sample in samples
        ]

    def _opens_block(self) -> bool:
        """Whether the next token is a block's first, and the row that predicts it lies in the finished text."""
        predicts_next = self._model.shifted or self._model.autoregressive
        return predicts_next and not self._parts.folded and 0 < self.canvas.cursor == self.canvas.stretch.start

    def _is_refresh(self) -> bool:
        """Whether to run the whole stretch. A shifted model's window lacks the row for its first place."""
        return not self._refreshed_from or (self._model.shifted and self.canvas.window[0] in self.canvas.masked)

    def _span(self) -> range:
        stretch = self.canvas.stretch
        window = self.canvas.window
        if self._is_refresh():
            first = self._row_for(stretch.start) if stretch.start in self.canvas.masked else stretch.start
            return range(min(self.cached, first), stretch.stop)
        return range(window[0], stretch.stop if self._parts.cache == "prefix" else window[-1] + 1)

    def _window(self) -> Sequence[int]:
        """Without the places after an end token, if the model would not know what to put there."""
        window = self.canvas.window
        if not self._parts.padded:
            for index, at in enumerate(window, 1):
                if at in self._drafts and self._drafts[at].token in self.params.end_tokens:
                    return window[:index]
        return window

    def _row_for(self, place: int) -> int:
        return place - self._model.shifted

    def _revises(self) -> bool:
        return self._parts.editing_threshold < 1

    def _plan_reading(self, pages: Sequence[int], span: range) -> Segment:
        if span.stop < self.canvas.stretch.start or not self._opens_block():
            return Segment(pages, self.canvas.rows(span), [])
        self._places = [span.stop]
        asked = self._without_mask(self._process(LogitsRequest(len(span) - 1, self._sampling.key(span.stop))))
        sampling = replace(self.params.sampling, temperature=0) if self._parts.greedy_opening else self.params.sampling
        return Segment(pages, self.canvas.rows(span), [asked], sampling, self.params.top)

    def _plan_denoising(self, pages: Sequence[int], span: range) -> Segment:
        """Only the cursor's past is known, so only its logits get the grammar. The others share its penalties."""
        canvas = self.canvas
        constrained = self._process(LogitsRequest(0))
        self._constrained = constrained.allowed is not None
        further = constrained._replace(allowed=None)
        if self.constraint.thinking and constrained.bias:
            # The thought may not end the text, but an answer after it may.
            bias = {token: own for token, own in constrained.bias.items() if token not in self.params.end_tokens}
            further = further._replace(bias=bias)
        revisable = max(span.start, canvas.stretch.start)  # rows from here on see the drafts
        self._places = [
            at
            for at in self._window()
            if at in canvas.masked or (self._revises() and at in self._drafts and self._row_for(at) >= revisable)
        ]
        if self._parts.predictor == "ancestral":
            self._places = self._due(self._places)
        elif self._parts.predictor:
            further = further._replace(score=canvas.mask)
            constrained = constrained._replace(score=canvas.mask)
        logits_requests = []
        for at in self._places:
            asked = constrained if at == canvas.cursor else further
            asked = asked._replace(row=self._row_for(at) - span.start, key=self._sampling.key(at, self._step))
            asked = self._restrict(asked, at)
            logits_requests.append(self._without_mask(asked) if at in self._wanted_mask else asked)
        top = max(self.params.top, 2 * (self._parts.score == "margin"))
        return Segment(pages, canvas.rows(span), logits_requests, self._sampling, top, noise=self._noise())

    def _due(self, places: Sequence[int]) -> list[int]:
        """The places that this step will fill. Known before the pass, they spare the others' logits, and idle steps."""
        while not (due := [at for at in places if self._is_due(at) or (self._constrained and at == places[0])]):
            self._step += 1
        return due

    def _is_due(self, place: int, sample: SampledToken | None = None) -> bool:
        assert self._parts.predictor is not None
        log_total = 0.0 if sample is None or sample.scored is None else MASK_LOGIT - sample.scored
        chance = self._time_step().chance(self._parts.predictor, math.exp(min(log_total, _MAX_LOG_SCORE)))
        return self._uniform(place) < chance

    def _uniform(self, place: int) -> float:
        """From the mask's own noise, which no pick uses. The keys of successive steps are too alike to serve."""
        return math.exp(-math.exp(-gumbel(self._luck(place), self.canvas.mask)))

    def _time_step(self) -> Step:
        return Step(self._step, self._parts.steps_per_block or min(_CHANCE_STEPS, len(self.canvas.window)))

    def _noise(self) -> float:
        """By the sampler's clock if it has one, else by the masks that there are."""
        share = len(self.canvas.masked) / len(self.canvas.tokens)
        return noise_at(self._time_step().time if self._parts.predictor else share)

    def _process(self, asked: LogitsRequest) -> LogitsRequest:
        return self.constraint.apply(asked)

    def _restrict(self, asked: LogitsRequest, place: int) -> LogitsRequest:
        """For a decoder with rules of its own about one place."""
        return asked

    def _without_mask(self, asked: LogitsRequest) -> LogitsRequest:
        """Not from the start: the references leave the mask's share in every confidence."""
        return asked._replace(bias={**(asked.bias or {}), self.canvas.mask: -math.inf})

    def _take_denoising(self, samples: dict[int, SampledToken], alone: bool) -> None:
        canvas = self.canvas
        parts = self._parts
        self._wanted_mask |= {at for at, sample in samples.items() if token_of(sample) == canvas.mask}
        samples = {at: sample for at, sample in samples.items() if sample.token != canvas.mask}
        was_full = canvas.masked.isdisjoint(self._window())
        edits = {
            at: sample
            for at, sample in samples.items()
            if at not in canvas.masked
            and sample.token != canvas.tokens[at]
            and confidence(sample) > parts.editing_threshold
        }
        candidates = {at: sample for at, sample in samples.items() if at in canvas.masked}
        chosen = [] if alone else self._choose(candidates, len(canvas.window))
        if (alone or self._constrained) and canvas.cursor in candidates:
            chosen.append(canvas.cursor)
        self._commit(edits | {at: candidates[at] for at in chosen})
        self._step += 1
        self._editing_steps += was_full

        full = canvas.masked.isdisjoint(self._window())
        revised = full and ((was_full and not edits) or self._editing_steps >= parts.editing_steps)
        # A grammar must hear of each token before it can rule on the next, so under one nothing waits for revision.
        if revised or self._constrained or not self._revises():
            self._settle()

    def _choose(self, candidates: dict[int, SampledToken], places: int) -> list[int]:
        """Which candidates to commit, in a window of so many places."""
        parts = self._parts
        if parts.predictor:
            return [at for at, sample in candidates.items() if self._is_due(at, sample)]
        steps = -(-parts.steps_per_block * parts.sub_block_length // parts.block_length) or places
        shares = counts(parts.schedule, places, steps)
        return committed(parts, candidates, shares[min(self._step, len(shares) - 1)], self._luck)

    def _luck(self, place: int) -> int:
        return self._sampling.key(place, self._step)

    def _commit(self, samples: dict[int, SampledToken]) -> None:
        for at, sample in samples.items():
            self.canvas.write(at, token_of(sample))
            self._drafts[at] = sample._replace(top=sample.top[: self.params.top])

    def _settle(self) -> None:
        """Walks right for as long as the constraint accepts what stands there, or knows what must."""
        while not self.done:
            at = self.canvas.cursor
            if at in self._drafts and not self.constraint.allows(self._drafts[at].token):
                self._prune()
            if at not in self._drafts:
                token = self.constraint.forced()
                if token is None:
                    return
                self._commit({at: SampledToken(token, 0.0, 0.0, [(token, 0.0)])})
            self._settle_one()

    def _settle_one(self) -> None:
        canvas = self.canvas
        sample = self._drafts.pop(canvas.cursor)
        self.settle(sample)
        if sample.token in self.params.end_tokens and self.answer[-1].part == "reasoning":
            self._prune()  # the padding after it would end the answer too
        canvas.advance()
        if not self.done and canvas.cursor not in canvas.window:
            self._move_window()

    def _prune(self) -> None:
        """Masks the drafts again: they were made for another text."""
        for at in self._drafts:
            self.canvas.write(at, None)
        self._drafts.clear()

    def _move_window(self) -> None:
        self.cached = min(self.cached, self.canvas.stretch.start)
        self.canvas.move_window()
        self._refreshed_from = None
        self._step = 0
        self._editing_steps = 0
