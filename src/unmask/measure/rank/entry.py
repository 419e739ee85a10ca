"""One claim about one model, with the evidence for it."""

import re
from dataclasses import dataclass
from typing import Literal

from unmask.measure.rank.cells import Amount
from unmask.measure.results import BenchRow, Result, ScoreRow

Tier = Literal["shared measurement", "provider report", "paper", "description only"]

USUAL_LENGTH = 500
_END_TO_END = "From sending the request to the last token, recounted"


@dataclass(frozen=True)
class RankEntry:
    model: str
    tier: Tier
    source: str  # the feed or run
    first_answer: Amount | None = None
    rate: Amount | None = None
    workload: str = ""
    boundary: str = ""
    hardware: str = ""
    access: str = ""
    date: str = ""
    note: str = ""
    measured: BenchRow | ScoreRow | None = None

    @property
    def scored(self) -> ScoreRow | None:
        return self.measured if isinstance(self.measured, ScoreRow) else None

    @property
    def is_exact(self) -> bool:
        return not any(amount and amount.bound for amount in (self.first_answer, self.rate))

    @property
    def omits_wait(self) -> bool:
        """True if the rate's clock is said to start only when the answer does."""
        return bool(re.search(r"after (the )?(first|generation)", self.boundary, re.IGNORECASE))

    def finish_s(self, length: float) -> float | None:
        """Derived, for a published rate that omits the wait."""
        if self.omits_wait and self.is_exact and self.first_answer and self.rate:
            return self.first_answer.value + length / self.rate.value
        return None

    @property
    def end_to_end(self) -> float | None:
        if finish := self.finish_s(USUAL_LENGTH):
            return USUAL_LENGTH / finish
        return self.rate.value if self.rate and self.measured else None


def entries_of(result: Result) -> list[RankEntry]:
    hardware = {endpoint.name: endpoint.hardware or "" for endpoint in result.endpoints}
    source, date = f"{result.format.replace('-', ' ')}, run {result.run}", result.date.date().isoformat()
    entries = [
        RankEntry(
            model=row.name,
            tier="shared measurement",
            source=source,
            first_answer=Amount(row.first_answer_s.p50) if row.first_answer_s.p50 else None,
            rate=Amount(row.tokens_per_s.p50) if row.tokens_per_s.p50 else None,
            workload=f"{_work(row)}, {row.concurrency} at a time",
            boundary=_END_TO_END,
            hardware=hardware.get(row.name, ""),
            date=date,
            note="; ".join([f"{row.samples} of {row.requests} timed", *row.flags]),
            measured=row,
        )
        for row in result.rows
    ]
    reached = {row.name for row in result.rows}
    return entries + [
        RankEntry(e.name, "shared measurement", source, date=date, note=e.failure or "The run ended before its turn")
        for e in result.endpoints
        if e.name not in reached
    ]


def _work(row: BenchRow | ScoreRow) -> str:
    return row.task if isinstance(row, ScoreRow) else f"{row.workload}, {row.length} tokens"
