"""How far a figure might move in another run: 95% intervals for scores and for times."""

import math
import statistics

from unmask.measure.results import Speed, Spread

Interval = tuple[float, float]

MIN_SAMPLES = 4  # fewer say nothing of their own spread
_Z = statistics.NormalDist().inv_cdf(0.975)
_Z_AT_P95 = statistics.NormalDist().inv_cdf(0.95)
# A percentile's standard error, in standard errors of the mean, for a normal distribution.
_MEDIAN_ERROR = 1.253
_P95_ERROR = 2.113
_ROUND_NOISE = 0.1  # requests that are sent together share their luck, which their spread does not show
DRIFT = 0.02  # of a machine or a network, which no number of requests averages out


def wilson(score: float, count: int) -> Interval:
    """Holds for few items and for scores near 0 or 1. Half points only make it cautious."""
    pull = _Z**2 / count
    middle = score + pull / 2
    reach = math.sqrt(pull * score * (1 - score) + pull**2 / 4)
    return max(0, round((middle - reach) / (1 + pull), 6)), min(1, round((middle + reach) / (1 + pull), 6))


def of_median(spread: Spread, row: Speed) -> Interval:
    return _around(spread.p50, _MEDIAN_ERROR, spread, row)


def of_p95(spread: Spread, row: Speed) -> Interval:
    return _around(spread.p95, _P95_ERROR, spread, row)


def _around(value: float | None, error: float, spread: Spread, row: Speed) -> Interval:
    """Takes the times to be log-normal, with the width that their p50 and p95 show. So a stored row is enough."""
    if not (value and spread.p50 and spread.p95) or row.samples < MIN_SAMPLES:
        return 0, math.inf
    sigma = abs(math.log(spread.p95) - math.log(spread.p50)) / _Z_AT_P95
    sampling = _students_t(row.samples - 1) * error * sigma / math.sqrt(row.samples)
    rounds = max(1, row.samples / max(1, row.concurrency))
    reach = min(50, math.hypot(sampling, _ROUND_NOISE / math.sqrt(rounds), DRIFT))
    return value * math.exp(-reach), value * math.exp(reach)


def _students_t(degrees: int) -> float:
    """Its 97.5th percentile, by the first terms of the Cornish-Fisher expansion."""
    return _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)
