"""A ranking as rows: for the terminal, the page and a spreadsheet."""

from collections.abc import Sequence
from typing import Any

from unmask.measure import tables
from unmask.measure.rank.cells import Amount
from unmask.measure.rank.entry import RankEntry
from unmask.measure.rank.ranking import League, Ranking


def amount(value: Amount | None) -> str:
    return f"{value.bound} {tables.figure(value.value)}".strip() if value else tables.MISSING


def figures(entry: RankEntry) -> dict[str, str]:
    scored = entry.scored
    return {
        "Score (95% interval)": f"{tables.score(scored.score, scored.interval)} of {scored.count}"
        if scored and scored.count
        else tables.MISSING,
        "First answer, s": amount(entry.first_answer),
        "Stated rate, tok/s": amount(None if entry.measured else entry.rate),
        "End to end, tok/s": tables.figure(entry.end_to_end),
    }


def known_figures(entries: Sequence[RankEntry]) -> list[str]:
    """The headings under which some entry has a figure."""
    rows = [figures(entry) for entry in entries]
    return [heading for heading in rows[0] if any(row[heading] != tables.MISSING for row in rows)]


def title(league: League) -> str:
    return league.first.workload or "Published feed, workload not stated"


def print_tables(ranking: Ranking) -> None:
    for league in ranking.leagues:
        rows = [{"Rank": str(place), "Model": entry.model, **figures(entry)} for place, entry in league.places]
        notes = [f"A shared measurement, ranked by {league.basis}. Timing: {league.first.boundary}."]
        notes += [league.first.scored.protocol] if league.first.scored else []
        notes += [f"{entry.model}: {entry.note}" for _, entry in league.places if entry.note]
        tables.print_table(f"{league.first.source}: {title(league)}", rows, notes)
    if ranking.unranked:
        rows = [
            {"Model": entry.model, "Tier": entry.tier, **figures(entry), "Why": why}
            | {"Workload": entry.workload if entry.measured else tables.MISSING}
            for entry, why in ranking.unranked
        ]
        tables.print_table("Not ranked", rows)


def records(ranking: Ranking) -> list[dict[str, Any]]:
    ranked = [
        {"group": number, "rank": place, **_record(entry), "ranked_by": league.basis, "unranked_because": None}
        for number, league in enumerate(ranking.leagues, 1)
        for place, entry in league.places
    ]
    return ranked + [
        {"group": None, "rank": None, **_record(entry), "ranked_by": None, "unranked_because": why}
        for entry, why in ranking.unranked
    ]


def _record(entry: RankEntry) -> dict[str, Any]:
    def cell(value: Amount | None) -> str | float | None:
        return None if not value else f"{value.bound}{value.value:g}" if value.bound else value.value

    scored = entry.scored
    low, high = scored.interval if scored and scored.interval else (None, None)
    return {
        "model": entry.model,
        "tier": entry.tier,
        "first_answer_s": cell(entry.first_answer),
        "output_tok_s": cell(entry.rate),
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
    }
