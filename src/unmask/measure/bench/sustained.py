"""The sustained rate: extra tokens over extra time, between short and long answers to like prompts."""

import math
import statistics
from collections.abc import Sequence

from unmask.measure import summary
from unmask.measure.sample import Sample

_MIN_EXTRA_TIME = 0.05  # as a share of the long answers' time
_MAX_OVER_STREAMED = 2


def sustained_rate(short: Sequence[Sample], long: Sequence[Sample]) -> tuple[float | None, str | None]:
    """The rate, or else a flag if the answers imply one that cannot be true."""
    if not short or not long or summary.artifacts([*short, *long]):
        return None, None
    short_tokens = statistics.fmean(sample.tokens for sample in short)
    extra_tokens = statistics.fmean(sample.tokens for sample in long) - short_tokens
    if extra_tokens < short_tokens / 2:  # answers of nearly one length would give only noise
        return None, None
    short_times = [sample.completion_s for sample in short]
    long_times = [sample.completion_s for sample in long]
    extra_s = statistics.fmean(long_times) - statistics.fmean(short_times)
    noise_s = 2 * math.hypot(_standard_error(short_times), _standard_error(long_times))
    if extra_s <= max(noise_s, _MIN_EXTRA_TIME * statistics.fmean(long_times)):
        return None, "no sustained rate: the longer answers' extra time is within the noise"
    rate = extra_tokens / extra_s
    streamed = max((sample.after_first_chunk_tokens_per_s or math.inf for sample in long), default=math.inf)
    if rate > _MAX_OVER_STREAMED * streamed:
        return None, f"no sustained rate: {rate:,.0f} tok/s cannot be true, as no answer streamed above {streamed:,.0f}"
    return rate, None


def _standard_error(times: Sequence[float]) -> float:
    return statistics.stdev(times) / math.sqrt(len(times)) if len(times) > 1 else 0
