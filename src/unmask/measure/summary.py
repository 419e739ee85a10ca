"""Turns the samples of like requests into a row, with a flag for whatever should make a reader doubt it."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from unmask.measure.endpoint import Endpoint
from unmask.measure.results import Speed, Spread
from unmask.measure.sample import Sample

_USAGE_TOLERANCE = 0.25  # tokenizers differ by about this much on English
_UNSEEN_TOKENS = 2  # an honest server may count an end token, and a space that we strip


def speed(endpoint: Endpoint, concurrency: int, samples: Sequence[Sample]) -> Speed:
    timed = [sample for sample in samples if sample.timed]
    stalls = [sample.longest_stall_s for sample in timed if sample.longest_stall_s is not None]
    by_kind = setbacks(samples)
    answered = [sample for sample in samples if sample.finish_reason or not sample.failure]
    several = artifacts(answered)
    flags = [*_flags(samples, timed), *(f"{kind} x{times}" for kind, times in sorted(by_kind.items()))]
    if several:
        flags.append(f"several artifacts answered ({', '.join(several[:5])})")
    return Speed(
        name=endpoint.name,
        model=_last(sample.model for sample in answered) or endpoint.served_model or endpoint.model,
        system_fingerprint=_last(sample.fingerprint for sample in answered),
        artifacts=several,
        concurrency=concurrency,
        requests=len(samples),
        samples=len(timed),
        failed=sum(bool(sample.failure) for sample in samples),
        looping=sum(sample.loops and not sample.failure for sample in samples),
        setbacks=by_kind,
        first_answer_s=_spread([sample.first_answer_s or 0 for sample in timed], slow_end=95),
        completion_s=_spread([sample.completion_s for sample in timed], slow_end=95),
        tokens_per_s=_spread([sample.tokens / sample.completion_s for sample in timed], slow_end=5),
        tokens=_median(sample.tokens for sample in timed),
        longest_stall_s=max(stalls, default=None),
        after_first_chunk_tokens_per_s=_median(sample.after_first_chunk_tokens_per_s for sample in timed),
        first_chunk_share=_median(sample.first_chunk_share for sample in timed),
        reasoning_tokens=_median(sample.reasoning_tokens or sample.usage.reasoning_tokens for sample in timed),
        usage_ratio=_usage_ratio(timed),
        cost_per_task=cost(endpoint, samples, tasks=sum(not sample.failure for sample in samples)),
        flags=flags,
    )


def setbacks(samples: Sequence[Sample]) -> Counter[str]:
    return sum((Counter(sample.setbacks) for sample in samples), Counter())


def artifacts(samples: Sequence[Sample]) -> list[str]:
    """The models or fingerprints that answered, if they were not all the same. Silence is no difference."""
    models = {sample.model for sample in samples if sample.model}
    fingerprints = {sample.fingerprint for sample in samples if sample.fingerprint}
    if len(models) <= 1 and len(fingerprints) <= 1:
        return []
    return sorted({f"{sample.model} {sample.fingerprint}".strip() for sample in samples} - {""})


def cost(endpoint: Endpoint, samples: Sequence[Sample], tasks: int) -> float | None:
    """What the server says it bills, for invalid answers too, over the tasks that were done."""
    answered = [s for s in samples if s.usage.completion_tokens or not s.failure]
    billed = [(s.usage.prompt_tokens, s.usage.completion_tokens) for s in answered]
    if not endpoint.price or not tasks or not billed or any(None in own for own in billed):
        return None
    return float(np.sum(np.array(billed, dtype=float) @ endpoint.price)) / 1e6 / tasks


def _flags(samples: Sequence[Sample], timed: Sequence[Sample]) -> Iterator[str]:
    failures = Counter(sample.failure for sample in samples if sample.failure)
    if failures:
        yield f"{failures.total()} failed ({failures.most_common(1)[0][0]})"
    if looping := sum(sample.loops and not sample.failure for sample in samples):
        yield f"{looping} looped and are not timed"
    if 2 * sum(sample.burst for sample in timed) > len(timed):
        yield "one burst, not a stream"
    ratio = _usage_ratio(timed)
    if ratio is not None and not 1 / (1 + _USAGE_TOLERANCE) <= ratio <= 1 + _USAGE_TOLERANCE:
        yield f"usage is {ratio:.2f} times the recount"
    if any(sample.usage.completion_tokens is None for sample in timed):
        yield "no usage"
    if 2 * sum(s.usage.cached_tokens or 0 for s in timed) > sum(s.usage.prompt_tokens or math.inf for s in timed):
        yield "prompts came mostly from the server's cache"


def _usage_ratio(samples: Sequence[Sample]) -> float | None:
    """Claimed over recounted answer tokens. Tool calls are left out: their markup is billed but never sent."""
    claimed = recounted = 0
    for sample in samples:
        if sample.usage.completion_tokens is not None and not sample.calls:
            own = sample.usage.completion_tokens - (sample.usage.reasoning_tokens or sample.reasoning_tokens)
            claimed += own - min(max(0, own - sample.tokens), _UNSEEN_TOKENS)
            recounted += sample.tokens
    return claimed / recounted if recounted else None


def _spread(values: Sequence[float], slow_end: int) -> Spread:
    return Spread(p50=np.percentile(values, 50), p95=np.percentile(values, slow_end)) if values else Spread()


def _last(values: Iterable[str]) -> str | None:
    return next(filter(None, reversed(list(values))), None)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
