"""Which masked places take their candidates after a pass: the scores, and the rules that use them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from unmask.backends.interface import SampledToken
from unmask.decoding.diffusion.settings import Parts, Schedule


def confidence(sample: SampledToken) -> float:
    return min(1.0, math.exp(sample.logprob))


def committed(parts: Parts, samples: Mapping[int, SampledToken], count: int, luck: Callable[[int], int]) -> list[int]:
    """At least one of the places in `samples`. `count` is the schedule's, and `luck` a random number for a place."""
    places = list(samples)
    if parts.entropy_bound is not None:
        return [places[index] for index in within_entropy([samples[at].entropy for at in places], parts.entropy_bound)]
    scores: dict[str, Callable[[int], float]] = {
        "confidence": lambda at: samples[at].logprob,
        "margin": lambda at: _margin(samples[at]),
        "entropy": lambda at: -samples[at].entropy,
        "random": luck,
        "leftmost": lambda at: -at,
    }
    ranked = sorted(places, key=scores[parts.score], reverse=True)
    if parts.threshold is None:
        return ranked[:count]
    return ranked[:1] + [at for at in ranked[1:] if confidence(samples[at]) > parts.threshold]


def within_entropy(entropies: Sequence[float], bound: float) -> list[int]:
    """The indices of the lowest entropies, for as long as those before each sum to at most `bound`."""
    order = np.argsort(entropies, kind="stable")
    ranked = np.asarray(entropies)[order]
    return order[np.cumsum(ranked) - ranked <= bound].tolist()


@lru_cache(maxsize=64)
def counts(schedule: Schedule, places: int, steps: int) -> tuple[int, ...]:
    """How many places each step commits. A step that would commit none is left out."""
    shares: list[int] = []
    left = places
    for step in range(steps - 1):
        shares.append(_SHARES[schedule](left, step, steps))
        left -= shares[-1]
    return tuple(share for share in (*shares, left) if share)


def _margin(sample: SampledToken) -> float:
    first, second, *_ = (math.exp(logprob) for _, logprob in (*sample.top, (0, -math.inf)))
    return first - second


def _even(left: int, step: int, steps: int) -> int:
    return -(-left // (steps - step))


# The references work out their times in float32, and its rounding decides close calls.
def _rounded(left: int, step: int, steps: int) -> int:
    now, then = 1 - (1 - np.array([steps - step, steps - step - 1], np.float32) / np.float32(steps))
    return round(left * (1 - float(then / now)))


def _floored(left: int, step: int, steps: int) -> int:
    now, then = (1 - 0.999 * np.array([step, step + 1]) / steps).astype(np.float32)
    return int(np.float32(left) * (1 - then / now))


_SHARES = {"even": _even, "rounded": _rounded, "floored": _floored}
