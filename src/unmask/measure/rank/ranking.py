"""A rank is given only among entries of one feed or run, one workload and one timing boundary."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from unmask.measure import intervals, tables
from unmask.measure.rank.cells import plain
from unmask.measure.rank.criteria import COST, RATE, SCORE, Criterion, Merit, criterion_for
from unmask.measure.rank.entry import RankEntry, Tier
from unmask.measure.results import BenchRow, ScoreRow

_UNSHARED: dict[Tier, str] = {
    "provider report": "The provider's own figure, by its own method",
    "paper": "A paper, with no shared measurement",
    "description only": "Described, not measured beside others by one method",
}

Unranked = list[tuple[RankEntry, str]]  # each with the reason


@dataclass(frozen=True)
class League:
    """The entries that share their conditions. Those of a run that could not be ranked stay beside the others."""

    basis: str
    places: list[tuple[int, RankEntry]]
    left_out: Unranked

    @property
    def entries(self) -> list[RankEntry]:
        return [entry for _, entry in self.places] + [entry for entry, _ in self.left_out]

    @property
    def first(self) -> RankEntry:
        return self.entries[0]


@dataclass(frozen=True)
class Ranking:
    leagues: list[League]
    unranked: Unranked  # in no league

    @property
    def entries(self) -> list[RankEntry]:
        return [entry for league in self.leagues for entry in league.entries] + [entry for entry, _ in self.unranked]

    @property
    def reasons(self) -> dict[tuple[Tier, str], list[RankEntry]]:
        grouped = defaultdict(list)
        for entry, why in self.unranked:
            grouped[entry.tier, why].append(entry)
        return grouped


def rank(entries: Sequence[RankEntry], by: str | None = None, min_success: float = 0.9) -> Ranking:
    groups: dict[tuple[str, ...], list[RankEntry]] = defaultdict(list)
    unranked: Unranked = []
    for entry in entries:
        reason = None if entry.measured else _published_obstacle(entry, criterion_for(entry, by))
        if reason:
            unranked.append((entry, reason))
        else:
            groups[conditions(entry)].append(entry)
    leagues = []
    for group in groups.values():
        criterion = criterion_for(group[0], by)
        times = Counter(plain(entry.model) for entry in group)
        fit = []
        left_out: Unranked = []
        for entry in group:
            reason = _measured_obstacle(entry, criterion, min_success)
            if not entry.measured and times[plain(entry.model)] > 1:
                unranked.append((entry, "The feed gives several figures for it"))
            elif reason:
                left_out.append((entry, reason))
            else:
                fit.append(entry)
        if len(fit) + len(left_out) > 1:
            leagues.append(League(_basis(group, fit, criterion), _places(fit, criterion), left_out))
        else:
            unranked += left_out + [
                (entry, "Nothing else shares its feed or run, workload and timing") for entry in fit
            ]
    return Ranking(leagues, sorted(unranked, key=lambda pair: get_args(Tier).index(pair[0].tier)))


def conditions(entry: RankEntry) -> tuple[str, ...]:
    """A feed on another day is another feed."""
    return tuple(map(plain, (entry.source, entry.date, entry.workload, entry.boundary)))


def _published_obstacle(entry: RankEntry, criterion: Criterion) -> str | None:
    if entry.tier in _UNSHARED:
        return _UNSHARED[entry.tier]
    obstacles = {
        f"No {criterion.name} is known": not criterion.merit(entry),
        "Its figure is only a bound": not entry.is_exact,
        "No feed or run is named": not entry.source,
        "Its timing boundary is not stated": not entry.boundary,
        "Its rate omits the wait, which is not known": criterion is RATE
        and entry.omits_wait
        and not entry.first_answer,
    }
    return next((reason for reason, found in obstacles.items() if found), None)


def _measured_obstacle(entry: RankEntry, criterion: Criterion, min_success: float) -> str | None:
    row = entry.measured
    if not row:
        return None
    if (row.success or 0) < min_success - 1e-9:
        return f"Its success, {tables.percent(row.success or 0)}, is under the floor of {tables.percent(min_success)}"
    if row.artifacts:
        return "Several models or fingerprints answered, and its figures mix them"
    if isinstance(row, BenchRow) and row.misses_length:
        return f"Its answers held {row.tokens:.0f} tokens, far from {row.length}"
    by_time = criterion not in (SCORE, COST)
    if (by_time or not isinstance(row, ScoreRow)) and 2 * row.samples < row.requests - row.failed:
        return "Fewer than half of its answers could be timed"
    return None if criterion.merit(entry) else f"No {criterion.name} is known"


def _basis(group: Sequence[RankEntry], fit: Sequence[RankEntry], criterion: Criterion) -> str:
    basis = criterion.basis(group[0])
    too_few = any(entry.measured and entry.measured.samples < intervals.MIN_SAMPLES for entry in fit)
    if too_few and criterion not in (SCORE, COST):
        return f"{basis}, and fewer than {intervals.MIN_SAMPLES} timed requests tie with anything"
    return basis


def _places(group: Sequence[RankEntry], criterion: Criterion) -> list[tuple[int, RankEntry]]:
    """An entry is behind only those that are wholly ahead of it, so overlapping intervals share a rank."""
    merits: list[tuple[Merit, RankEntry]] = [(merit, entry) for entry in group if (merit := criterion.merit(entry))]
    lows = sorted(merit.low for merit, _ in merits)
    merits.sort(key=lambda pair: pair[0].value, reverse=True)
    places = [(1 + len(lows) - bisect.bisect_right(lows, merit.high), entry) for merit, entry in merits]
    return sorted(places, key=lambda pair: pair[0])
