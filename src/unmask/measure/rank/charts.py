"""The three kinds of chart, as geometry for the page to draw. Unlike measurements never share a chart."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from unmask.measure.rank.cells import plain
from unmask.measure.rank.entry import RankEntry
from unmask.measure.results import BenchRow

_DERIVED_LENGTHS = (20, 500, 2000)


@dataclass(frozen=True)
class ChartPoint:
    x: float
    y: float
    label: str = ""
    reach: tuple[float, float] | None = None  # of y's interval


@dataclass(frozen=True)
class Axis:
    """Always from zero, so that distances are in proportion."""

    label: str
    ticks: list[float]

    @classmethod
    def over(cls, label: str, values: Iterable[float], most: float = math.inf) -> "Axis":
        top = min(most, 1.04 * max(*values, 1e-6))
        power = 10 ** math.floor(math.log10(top / 5))
        step = next(size * power for size in (1, 2, 2.5, 5, 10) if 5 * size * power >= top)
        return cls(label, [round(n * step, 9) for n in range(math.ceil(top / step) + 1)])

    def share(self, value: float) -> float:
        return value / self.ticks[-1]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    series: dict[str, list[ChartPoint]]  # by model
    x: Axis
    y: Axis
    line: str = ""  # "measured" or "derived", if the points are joined


def wait_against_rate(entries: Sequence[RankEntry]) -> Iterator[Chart]:
    for measured, label in ((True, "End-to-end rate, tokens/s"), (False, "Stated rate, tokens/s")):
        points = [
            (entry, ChartPoint(entry.first_answer.value, entry.rate.value, _length(entry)))
            for entry in entries
            if entry.first_answer and entry.rate and entry.is_exact and not entry.scored
            if bool(entry.measured) == measured
        ]
        yield from _charts(points, "First answer, s", label)


def quality_against_speed(entries: Sequence[RankEntry]) -> Iterator[Chart]:
    points = [
        (entry, ChartPoint(entry.rate.value, 100 * row.score, reach=(100 * row.interval[0], 100 * row.interval[1])))
        for entry in entries
        if (row := entry.scored) and row.score is not None and row.interval and entry.rate
    ]
    return _charts(points, "End-to-end rate, tokens/s", "Score, %", most_y=100)


def time_by_length(entries: Sequence[RankEntry]) -> Iterator[Chart]:
    measured = [
        (entry, ChartPoint(row.tokens, row.completion_s.p50))
        for entry in entries
        if isinstance(row := entry.measured, BenchRow) and row.tokens and row.completion_s.p50
    ]
    derived = [
        (e, ChartPoint(length, finish))
        for e in entries
        for length in _DERIVED_LENGTHS
        if (finish := e.finish_s(length))
    ]
    yield from _charts(measured, "Answer length, tokens", "Time to finish, s", line="measured")
    yield from _charts(derived, "Answer length, tokens", "Time to finish, s (first answer + length / rate)", "derived")


def _charts(
    points: Iterable[tuple[RankEntry, ChartPoint]], x_label: str, y_label: str, line: str = "", most_y: float = math.inf
) -> Iterator[Chart]:
    groups: dict[tuple[str, ...], list[tuple[RankEntry, ChartPoint]]] = defaultdict(list)
    for entry, point in points:
        groups[tuple(map(plain, (_title(entry), entry.source, entry.date, entry.boundary)))].append((entry, point))
    for group in groups.values():
        first, series = group[0][0], defaultdict(list)
        for entry, point in sorted(group, key=lambda pair: pair[1].x):
            series[entry.model].append(point)
        x = Axis.over(x_label, [point.x for _, point in group])
        y = Axis.over(y_label, [point.reach[1] if point.reach else point.y for _, point in group], most_y)
        caption = ". ".join(filter(None, [first.source, first.scored.protocol if first.scored else first.boundary]))
        yield Chart(_title(first), caption, dict(sorted(series.items())), x, y, line)


def _title(entry: RankEntry) -> str:
    if row := entry.measured:
        return f"{row.workload if isinstance(row, BenchRow) else row.task}, {row.concurrency} at a time"
    if entry.tier == "shared measurement":
        return entry.workload or "Published feed"
    return f"Not ranked: {entry.note or entry.tier}"


def _length(entry: RankEntry) -> str:
    return f"{entry.measured.length} tokens" if isinstance(entry.measured, BenchRow) else ""
