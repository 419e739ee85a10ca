"""A ranking as rows: for the terminal, the page and a spreadsheet."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from unmask.measure import tables
from unmask.measure.rank.cells import Amount
from unmask.measure.rank.entry import RankEntry
from unmask.measure.rank.ranking import League, Ranking
from unmask.measure.results import Spread

SCORE_HEADING = "Score (95% interval)"
REPEATS = "A model is listed once for each figure: sources, workloads and runs differ, so none is averaged."


def amount(value: Amount | None) -> str:
    return f"{value.bound} {tables.figure(value.value)}".strip() if value else tables.MISSING


def figures(entry: RankEntry) -> dict[str, str]:
    row = entry.measured
    scored = entry.scored
    completion = row.completion_s if row else Spread()
    return {
        SCORE_HEADING: tables.score(scored.score, scored.interval) if scored else tables.MISSING,
        "Scored": f"{scored.count}/{scored.count + scored.unscored}" if scored else tables.MISSING,
        "Success": tables.percent(row.success if row else None),
        "First answer, s": amount(entry.first_answer),
        "Finish p50, s": tables.figure(completion.p50),
        "Finish p95, s": tables.figure(completion.p95),
        "Stated rate, tok/s": amount(None if row else entry.rate),
        "End to end, tok/s": tables.figure(entry.end_to_end),
        "Cost a right answer": tables.figure(entry.cost if scored else None),
        "Cost an answer": tables.figure(None if scored else entry.cost),
    }


def known_figures(entries: Sequence[RankEntry]) -> list[str]:
    """The headings under which some entry has a figure."""
    rows = [figures(entry) for entry in entries]
    return [heading for heading in rows[0] if any(row[heading] != tables.MISSING for row in rows)]


def served(entry: RankEntry) -> str:
    """What answered, as the server named it, unless the entry's own name says so."""
    row = entry.measured
    parts = [row.model, row.system_fingerprint] if row else []
    return " ".join(part for part in parts if part and part != entry.model)


def title(league: League) -> str:
    return league.first.workload or "Published feed, workload not stated"


def places(league: League) -> list[tuple[str, RankEntry]]:
    """A shared rank is written "=1"."""
    times = Counter(place for place, _ in league.places)
    return [(f"={place}" if times[place] > 1 else str(place), entry) for place, entry in league.places]


def has_repeats(ranking: Ranking) -> bool:
    return len({entry.model for entry, _ in ranking.unranked}) < len(ranking.unranked)


def print_tables(ranking: Ranking) -> None:
    for league in ranking.leagues:
        placed = places(league) + [("none", entry) for entry, _ in league.left_out]
        rows = [{"Rank": place, "Model": entry.model, **figures(entry)} for place, entry in placed]
        notes = [f"A shared measurement, ranked by {league.basis}. Timing: {league.first.boundary}."]
        notes += [f"Scored: {league.first.scored.protocol}."] if league.first.scored else []
        notes += [f"{entry.model} is not ranked. {why}." for entry, why in league.left_out]
        notes += [f"{entry.model}: {entry.note}" for entry in league.entries if entry.note]
        tables.print_table(f"{league.first.source}: {title(league)}", rows, notes)
    for (tier, why), entries in ranking.reasons.items():
        rows = [{"Model": entry.model, **figures(entry), "Conditions": _conditions(entry)} for entry in entries]
        repeats = len({entry.model for entry in entries}) < len(entries)
        tables.print_table(f"Not ranked ({tier}): {why}", rows, [REPEATS] if repeats else [])


def records(ranking: Ranking) -> list[dict[str, Any]]:
    def record(group: int | None, place: int | None, entry: RankEntry, basis: str | None, why: str | None) -> Any:
        return {"group": group, "rank": place, **_record(entry), "ranked_by": basis, "unranked_because": why}

    rows = []
    for group, league in enumerate(ranking.leagues, 1):
        rows += [record(group, place, entry, league.basis, None) for place, entry in league.places]
        rows += [record(group, None, entry, None, why) for entry, why in league.left_out]
    return rows + [record(None, None, entry, None, why) for entry, why in ranking.unranked]


def _conditions(entry: RankEntry) -> str:
    parts = [entry.workload or entry.boundary, entry.note if entry.tier == "shared measurement" else "", entry.source]
    return "; ".join(filter(None, parts)) or tables.MISSING


def _cell(value: Amount | None) -> str | float | None:
    if not value:
        return None
    return f"{value.bound}{value.value:g}" if value.bound else value.value


def _record(entry: RankEntry) -> dict[str, Any]:
    row = entry.measured
    scored = entry.scored
    low, high = scored.interval if scored and scored.interval else (None, None)
    return {
        "model": entry.model,
        "tier": entry.tier,
        "first_answer_s": _cell(entry.first_answer),
        "output_tok_s": _cell(entry.rate),
        "end_to_end_tok_s": entry.end_to_end,
        "score": scored and scored.score,
        "score_low": low,
        "score_high": high,
        "count": scored and scored.count,
        "workload": entry.workload,
        "timing_boundary": entry.boundary,
        "hardware": entry.hardware,
        "access": entry.access,
        "date": entry.date,
        "source": entry.source,
        "note": entry.note,
        "success": row and row.success,
        "completion_s_p50": row and row.completion_s.p50,
        "completion_s_p95": row and row.completion_s.p95,
        "cost_per_task": row and row.cost_per_task,
        "cost_per_right_answer": scored and scored.cost_per_right_answer,
        "served_model": row and row.model,
        "system_fingerprint": row and row.system_fingerprint,
        "url": entry.url,
    }
