"""A rank is given only among entries of one feed or run, one workload and one timing boundary."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from unmask.measure.rank.cells import plain
from unmask.measure.rank.entry import USUAL_LENGTH, RankEntry, Tier

_UNSHARED: dict[Tier, str] = {
    "provider report": "The provider's own figure, by its own method",
    "paper": "A paper, with no shared measurement",
    "description only": "Described, not measured beside others by one method",
}


@dataclass(frozen=True)
class League:
    basis: str
    places: list[tuple[int, RankEntry]]

    @property
    def first(self) -> RankEntry:
        return self.places[0][1]

    def share(self, entry: RankEntry) -> float:
        """Of a full score, or of the leader's rate."""
        return entry.scored.score or 0 if entry.scored else _merit(entry)[0] / _merit(self.first)[0]


@dataclass(frozen=True)
class Ranking:
    leagues: list[League]
    unranked: list[tuple[RankEntry, str]]  # each with the reason

    @property
    def entries(self) -> list[RankEntry]:
        return [entry for league in self.leagues for _, entry in league.places] + [entry for entry, _ in self.unranked]

    @property
    def reasons(self) -> dict[tuple[Tier, str], list[RankEntry]]:
        grouped = defaultdict(list)
        for entry, why in self.unranked:
            grouped[entry.tier, why].append(entry)
        return grouped


def rank(entries: Sequence[RankEntry]) -> Ranking:
    groups: dict[tuple[str, ...], list[RankEntry]] = defaultdict(list)
    unranked, leagues = [], []
    for entry in entries:
        if reason := _obstacle(entry):
            unranked.append((entry, reason))
        else:
            groups[_conditions(entry)].append(entry)
    for group in groups.values():
        times = Counter(plain(entry.model) for entry in group)
        single = [entry for entry in group if times[plain(entry.model)] == 1]
        unranked += [(e, "The feed gives several figures for it") for e in group if times[plain(e.model)] > 1]
        if len(single) > 1:
            leagues.append(_league(single))
        else:
            unranked += [(entry, "Nothing else shares its feed or run, workload and timing") for entry in single]
    return Ranking(leagues, sorted(unranked, key=lambda pair: get_args(Tier).index(pair[0].tier)))


def _conditions(entry: RankEntry) -> tuple[str, ...]:
    """A feed on another day is another feed."""
    return tuple(map(plain, (entry.source, entry.date, entry.workload, entry.boundary)))


def _obstacle(entry: RankEntry) -> str | None:
    if entry.tier in _UNSHARED:
        return _UNSHARED[entry.tier]
    if scored := entry.scored:
        return "Some items were not scored" if scored.unscored or not scored.interval else None
    row = entry.measured
    obstacles = {
        "No rate is known": not entry.rate,
        "Its figure is only a bound": not entry.is_exact,
        "No feed or run is named": not entry.source,
        "Its timing boundary is not stated": not entry.boundary,
        "Its rate omits the wait, which is not known": entry.omits_wait and not entry.first_answer,
        "Fewer than half of its requests could be timed": row and 2 * row.samples < row.requests,
    }
    return next((reason for reason, found in obstacles.items() if found), None)


def _league(group: list[RankEntry]) -> League:
    """An entry is behind only those that are wholly ahead of it, so ties and overlapping intervals share a rank."""
    if group[0].scored:
        basis = "score; overlapping intervals share a rank"
    elif group[0].omits_wait:
        basis = f"end-to-end rate, derived for an answer of {USUAL_LENGTH} tokens"
    else:
        basis = "end-to-end rate" if group[0].measured else "rate as stated"
    group = sorted(group, key=_merit, reverse=True)
    lows = sorted(_merit(entry)[0] for entry in group)
    return League(basis, [(1 + len(lows) - bisect.bisect_right(lows, _merit(entry)[1]), entry) for entry in group])


def _merit(entry: RankEntry) -> tuple[float, float]:
    if entry.scored and entry.scored.interval:
        return entry.scored.interval
    assert entry.rate
    rate = entry.end_to_end or entry.rate.value
    return rate, rate
