"""What a table can be ordered by. Each gives an entry's merit, with the range that noise leaves it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from unmask.measure import intervals
from unmask.measure.rank.entry import USUAL_LENGTH, RankEntry


@dataclass(frozen=True)
class Merit:
    """Higher is better, so times and costs are negated."""

    value: float
    low: float
    high: float

    def __neg__(self) -> "Merit":
        return Merit(-self.value, -self.high, -self.low)


@dataclass(frozen=True)
class Criterion:
    name: str
    merit: Callable[[RankEntry], Merit | None]

    def basis(self, entry: RankEntry) -> str:
        if entry.measured:
            return f"{_measured_name(self, entry)}; a difference within the noise is a tie"
        if self is RATE and entry.omits_wait:
            return f"end-to-end rate, derived for an answer of {USUAL_LENGTH} tokens"
        return f"{self.name} as stated"


def criterion_for(entry: RankEntry, by: str | None) -> Criterion:
    """Without `by`, scores are ranked by score and speeds by rate."""
    if by in (None, "score"):
        return SCORE if entry.scored else RATE
    return _BY_OPTION[by]


def _measured_name(criterion: Criterion, entry: RankEntry) -> str:
    if criterion is COST:
        return "cost of a right answer" if entry.scored else "cost of an answer"
    return "end-to-end rate" if criterion is RATE else criterion.name


def _score(entry: RankEntry) -> Merit | None:
    row = entry.scored
    if not row or row.score is None or not row.interval:
        return None
    low, high = row.interval
    unknown = row.unscored / max(1, row.count + row.unscored)  # these might have gone either way
    return Merit(row.score, low * (1 - unknown), high * (1 - unknown) + unknown)


def _rate(entry: RankEntry) -> Merit | None:
    if not entry.rate:
        return None
    rate = entry.end_to_end or entry.rate.value
    row = entry.measured
    return Merit(rate, *intervals.of_median(row.tokens_per_s, row)) if row else Merit(rate, rate, rate)


def _first_answer(entry: RankEntry) -> Merit | None:
    if not entry.first_answer:
        return None
    wait = entry.first_answer.value
    row = entry.measured
    return -(Merit(wait, *intervals.of_median(row.first_answer_s, row)) if row else Merit(wait, wait, wait))


def _p95(entry: RankEntry) -> Merit | None:
    row = entry.measured
    if not row or not row.completion_s.p95:
        return None
    return -Merit(row.completion_s.p95, *intervals.of_p95(row.completion_s, row))


def _cost(entry: RankEntry) -> Merit | None:
    row = entry.measured
    if not row or row.cost_per_task is None:
        return None
    low, high = row.cost_per_task * (1 - intervals.DRIFT), row.cost_per_task * (1 + intervals.DRIFT)
    score = _score(entry) or Merit(1, 1, 1)
    return -Merit(_over(row.cost_per_task, score.value), _over(low, score.high), _over(high, score.low))


def _over(cost: float, share_right: float) -> float:
    return cost / share_right if share_right else math.inf


SCORE = Criterion("score", _score)
RATE = Criterion("rate", _rate)
COST = Criterion("cost", _cost)
_BY_OPTION = {
    "rate": RATE,
    "first-answer": Criterion("time to first answer", _first_answer),
    "p95": Criterion("p95 time to finish", _p95),
    "cost": COST,
}
