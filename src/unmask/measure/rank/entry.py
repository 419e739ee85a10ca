"""One claim about one model, with the evidence for it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from unmask.measure.rank.cells import Amount
from unmask.measure.results import BenchResult, BenchRow, ItemRecord, Result, ScoreRow
from unmask.measure.timeline import ABORTED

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
    url: str = ""
    measured: BenchRow | ScoreRow | None = None
    items: Sequence[ItemRecord] = field(default=(), repr=False)  # of a score, if it came from a result file

    @property
    def scored(self) -> ScoreRow | None:
        return self.measured if isinstance(self.measured, ScoreRow) else None

    @property
    def cost(self) -> float | None:
        """Of a right answer where answers were scored, else of a valid one."""
        if self.scored:
            return self.scored.cost_per_right_answer
        return self.measured.cost_per_task if self.measured else None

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


def run_name(row_kind: type, run: str) -> str:
    return f"unmask {'bench' if row_kind is BenchRow else 'eval'}, run {run}"


def measured_entry(
    row: BenchRow | ScoreRow, run: str, date: str, url: str, hardware: str, items: Sequence[ItemRecord] = ()
) -> RankEntry:
    untimed = [f"{row.samples} of {row.requests} timed"] if row.samples < row.requests else []
    return RankEntry(
        model=row.name,
        tier="shared measurement",
        source=run_name(type(row), run),
        first_answer=Amount(row.first_answer_s.p50) if row.first_answer_s.p50 else None,
        rate=Amount(row.tokens_per_s.p50) if row.tokens_per_s.p50 else None,
        workload=row.label,
        boundary=_END_TO_END,
        hardware=hardware,
        date=date,
        note="; ".join([*untimed, *row.flags]),
        url=url,
        measured=row,
        items=items,
    )


def entries_of(result: Result) -> list[RankEntry]:
    endpoints = {endpoint.name: endpoint for endpoint in result.endpoints}
    date = result.date.date().isoformat()
    entries = []
    for row in result.rows:
        items = []
        if isinstance(result, BenchResult) and isinstance(row, BenchRow):
            row = _with_aborts_failed(row, result)
        elif isinstance(row, ScoreRow) and not isinstance(result, BenchResult):
            items = [item for item in result.items if item.name == row.name and item.task == row.task]
        endpoint = endpoints.get(row.name)
        url = endpoint.url if endpoint and not endpoint.local else ""
        hardware = endpoint.hardware if endpoint else None
        entries.append(measured_entry(row, result.run, date, url, hardware or "", items))
    reached = {row.name for row in result.rows}
    source = run_name(BenchRow if isinstance(result, BenchResult) else ScoreRow, result.run)
    for name, endpoint in endpoints.items():
        if name not in reached:
            note = endpoint.failure or "The run ended before its turn"
            entries.append(RankEntry(name, "shared measurement", source, date=date, note=note))
    return entries


def _with_aborts_failed(row: BenchRow, result: BenchResult) -> BenchRow:
    """Older result files count an aborted request as a success."""
    aborts = sum(
        request.get("finish_reason") in ABORTED and not request.get("failure")
        for request in result.requests
        if (request.get("name"), request.get("length"), request.get("concurrency"))
        == (row.name, row.length, row.concurrency)
    )
    return row.model_copy(update={"failed": row.failed + aborts}) if aborts else row
