"""The three kinds of chart, as geometry for the page to draw. Unlike measurements never share a chart."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from unmask.measure.rank.cells import plain
from unmask.measure.rank.entry import RankEntry
from unmask.measure.results import BenchRow, describe_case

_DERIVED_LENGTHS = (20, 500, 2000)
_LABEL_WIDTH = 0.3  # as shares of the axes
_LABEL_HEIGHT = 0.07


@dataclass(frozen=True)
class ChartPoint:
    x: float
    y: float
    label: str = ""
    reach: tuple[float, float] | None = None  # of y's interval
    tail: float | None = None  # x's p95


@dataclass(frozen=True)
class ChartAxis:
    """Always from zero, so that distances are in proportion."""

    label: str
    ticks: list[float]

    @classmethod
    def over(cls, label: str, values: Iterable[float], limit: float = math.inf) -> "ChartAxis":
        top = min(limit, 1.04 * max(*values, 1e-6))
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
    x: ChartAxis
    y: ChartAxis
    line: str = ""  # "measured" or "derived", if the points are joined

    @property
    def labelled(self) -> list[ChartPoint]:
        """The points whose labels have room, so that none is written over another."""
        kept: list[ChartPoint] = []
        for point in sorted(itertools.chain(*self.series.values()), key=lambda point: -point.y):
            gaps = ((self.x.share(abs(point.x - own.x)), self.y.share(abs(point.y - own.y))) for own in kept)
            if point.label and all(across > _LABEL_WIDTH or up > _LABEL_HEIGHT for across, up in gaps):
                kept.append(point)
        return kept


def wait_against_rate(entries: Sequence[RankEntry]) -> Iterator[Chart]:
    for measured, label in ((True, "End-to-end rate, tokens/s"), (False, "Stated rate, tokens/s")):
        points = [
            (entry, ChartPoint(entry.first_answer.value, entry.rate.value, _length(entry)))
            for entry in entries
            if entry.first_answer and entry.rate and entry.is_exact and not entry.scored
            if bool(entry.measured) == measured
        ]
        yield from _charts(points, "First answer, s", label)


def quality_against_time(entries: Sequence[RankEntry]) -> Iterator[Chart]:
    points = []
    for entry in entries:
        row = entry.scored
        if row and row.score is not None and row.interval and row.completion_s.p50:
            low, high = row.interval
            point = ChartPoint(row.completion_s.p50, 100 * row.score, "", (100 * low, 100 * high), row.completion_s.p95)
            points.append((entry, point))
    return _charts(points, "Time to finish an answer, s", "Score, %", max_y=100)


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
    points: Iterable[tuple[RankEntry, ChartPoint]], x_label: str, y_label: str, line: str = "", max_y: float = math.inf
) -> Iterator[Chart]:
    groups: dict[tuple[str, ...], list[tuple[RankEntry, ChartPoint]]] = defaultdict(list)
    for entry, point in points:
        groups[tuple(map(plain, (_title(entry), entry.source, entry.date, entry.boundary)))].append((entry, point))
    for group in groups.values():
        first = group[0][0]
        series = defaultdict(list)
        for entry, point in sorted(group, key=lambda pair: pair[1].x):
            series[entry.model].append(point)
        x = ChartAxis.over(x_label, [point.tail or point.x for _, point in group])
        y = ChartAxis.over(y_label, [point.reach[1] if point.reach else point.y for _, point in group], max_y)
        caption = " · ".join(filter(None, [first.source, first.scored.protocol if first.scored else first.boundary]))
        yield Chart(_title(first), caption, dict(sorted(series.items())), x, y, line)


def _title(entry: RankEntry) -> str:
    row = entry.measured
    if isinstance(row, BenchRow):
        return describe_case(row.workload, row.input_length, row.concurrency, length=None)
    if row:
        return row.label
    if entry.tier == "shared measurement":
        return entry.workload or "Published feed"
    return f"Not ranked: {entry.note or entry.tier}"


def _length(entry: RankEntry) -> str:
    row = entry.measured
    return f"{row.length} tokens" if isinstance(row, BenchRow) and row.length else ""
