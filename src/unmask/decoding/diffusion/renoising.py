"""For a model whose noise is random tokens, as DiffusionGemma's is.

No mask says which places are open, so every pass decides afresh which to keep: those within an entropy budget.
The others get new noise. Once the likeliest text holds still, that text is settled, and the next canvas opens.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unmask.backends.interface import (
    LogitsRequest,
    SampledToken,
    Sampling,
    Segment,
    SegmentOutput,
    block_rows,
    causal_rows,
)
from unmask.decoding.decoder import Budget, Decoder, GenerationParams, Place, token_of
from unmask.decoding.diffusion.commit import confidence, within_entropy
from unmask.decoding.diffusion.settings import check_block_length, checked, refusal
from unmask.families.architecture import Architecture

_LOOSENESS = {"instant": 4, "low": 2, "medium": 1, "high": 0.25}  # of the entropy bound, by reasoning effort


@dataclass(frozen=True)
class Renoising:
    """The published sampler, under the names that a checkpoint's generation config amends it by."""

    block_length: int
    max_denoising_steps: int = 48
    t_min: float = 0.4
    t_max: float = 0.8
    entropy_bound: float = 0.1
    stability_threshold: int = 1  # passes that must leave the likeliest text unchanged ...
    confidence_threshold: float = 0.005  # ... and the mean entropy that it must be under

    @classmethod
    def of(cls, architecture: Architecture, asked: Mapping[str, Any] | None, effort: str | None = None) -> "Renoising":
        model = architecture.diffusion
        assert model is not None
        given = checked(asked, ("block_length", "steps_per_block", "entropy_bound", "cache"), model.preset)
        check_block_length(model, given)
        if given.pop("cache", "exact") != "exact":
            raise refusal("cache", f"is always exact for a {model.preset} model; leave it out")
        if "steps_per_block" in given:
            given["max_denoising_steps"] = given.pop("steps_per_block")
        fields: dict[str, Any] = {"block_length": model.block, **model.defaults, **given}
        sampler = cls(**fields)
        looseness = 1 if effort is None or "entropy_bound" in given else _LOOSENESS[effort]
        return replace(sampler, entropy_bound=looseness * sampler.entropy_bound)

    def temperature(self, step: int) -> float:
        return self.t_min + (self.t_max - self.t_min) * max(1 - step / self.max_denoising_steps, 0)


def noise(sampling: Sampling, places: range, step: int, vocabulary: int) -> list[int]:
    return np.random.default_rng(sampling.key(places.start, step)).integers(vocabulary, size=len(places)).tolist()


class RenoisingDecoder(Decoder):
    """Where the constraint objects, the text before that place is pinned, and the same canvas is denoised on."""

    def __init__(self, params: GenerationParams, vocabulary: int, sampler: Renoising) -> None:
        super().__init__(params)
        self.cache_kind = None if params.images else "causal"  # every image has the same tokens
        self._vocabulary = vocabulary
        self._sampler = sampler
        # The sampler reads its entropies off its own temperatures. A request's would upset it, so only 0 counts:
        # it takes the likeliest tokens, from noise that is always the same.
        self._greedy = not params.sampling.temperature
        seed = 0 if self._greedy else params.sampling.seed
        self._sampling = Sampling(seed=seed, repetition_penalty=params.sampling.repetition_penalty, shaped=True)
        self.settle_forced()
        self._open_canvas()
        self._caught_up_at = len(self.tokens)  # with less than this in the cache, it is reading a prompt

    def _open_canvas(self) -> None:
        start = len(self.tokens)
        self._places = range(start, min(start + self._sampler.block_length, self.params.context))
        self._kept: dict[int, SampledToken] = {}
        self._text: list[int] = []
        self._carry: object = None
        self._step = 0
        self._unchanged_for = 0

    @property
    def prefill_left(self) -> int:
        return self._places.start - self.cached if self.cached < self._caught_up_at else 0

    @property
    def min_rows(self) -> int:
        return self._places.start - self.cached or len(self._places)

    def slots_needed(self, rows: int) -> int:
        return self._places.stop

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        start = self._places.start
        images = self.params.images
        if self.cached < start:
            stop = min(self.cached + budget.rows, start) if self.prefill_left else start
            stop = max([stop, *(image.start + image.length for image in images if image.start < stop)])
            return Segment(pages, causal_rows(self.tokens[self.cached : stop], self.cached), [], images=images)

        canvas = noise(self._sampling, self._places, self._step, self._vocabulary)
        for at, sample in self._kept.items():
            canvas[at - start] = sample.token
        canvas[: len(self.tokens) - start] = self.tokens[start:]
        # Later places share the penalties, but not the grammar, nor a thought's ban on ending.
        constrained = self.constraint.apply(LogitsRequest(0))
        later = LogitsRequest(0) if self.constraint.thinking else constrained._replace(allowed=None)
        logits_requests = [
            (constrained if at == len(self.tokens) else later)._replace(
                row=at - start, key=self._sampling.key(at, self._step)
            )
            for at in self._places
        ]
        sampling = replace(self._sampling, temperature=self._sampler.temperature(self._step))
        rows = block_rows(canvas, start)
        top = max(self.params.top, 1)
        return Segment(pages, rows, logits_requests, sampling, top, denoising=True, carry=self._carry)

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        if not segment.denoising:
            self.cached += len(segment.rows)
            self._caught_up_at = max(self._caught_up_at, self.cached)
            return
        sampler = self._sampler
        first = len(self.tokens)
        drawn = [sample for sample in output.samples[first - self._places.start :] if sample]
        likeliest = [self._likeliest(sample) for sample in drawn]
        entropies = [sample.entropy for sample in drawn]
        kept = likeliest if self._greedy else drawn
        self._kept = {first + index: kept[index] for index in within_entropy(entropies, sampler.entropy_bound)}

        text = [sample.token for sample in likeliest]
        self._unchanged_for = self._unchanged_for + 1 if text == self._text else 0
        self._text = text
        self._carry = output.carry
        self._step += 1
        stable = self._unchanged_for >= sampler.stability_threshold
        sure = statistics.fmean(entropies) < sampler.confidence_threshold
        if (stable and sure) or self._step >= sampler.max_denoising_steps:
            self._settle(likeliest)

    def warnings(self) -> list[str]:
        given = (name for name in ("temperature", "top_p", "top_k", "min_p") if name in self.params.given)
        unapplied = (name for name in given if getattr(self.params.sampling, name) not in (0, 1))
        return [f"{name} is not applied: this model follows its own schedule of temperatures." for name in unapplied]

    def draft(self) -> list[Place]:
        samples = map(self._kept.get, range(len(self.tokens), min(self._places.stop, self.end)))
        return [Place(sample.token, confidence(sample)) if sample else Place(None) for sample in samples]

    def _likeliest(self, sample: SampledToken) -> SampledToken:
        token_of(sample)
        token, logprob = sample.top[0]
        return sample._replace(token=token, logprob=logprob, top=sample.top[: self.params.top])

    def _settle(self, samples: Sequence[SampledToken]) -> None:
        for sample in samples:
            if self.done or not self.constraint.allows(sample.token):
                break
            self.settle(sample)
            if sample.token in self.params.end_tokens:  # if it closed only a thought, what follows is padding
                self._kept = {}
                break
        self.settle_forced()
        if len(self.tokens) >= self._places.stop:
            self._open_canvas()
