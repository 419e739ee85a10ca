"""Tables for the terminal and for spreadsheets. In both, text stays text and a missing figure stays empty."""

import csv
import io
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.table import Column, Table

from unmask.measure.results import Speed, Spread
from unmask.storage import replacing

MISSING = "-"


def figure(value: float | None) -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return MISSING
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def both(spread: Spread) -> str:
    return MISSING if spread.p50 is None else f"{figure(spread.p50)} ({figure(spread.p95)})"


def score(share: float | None, interval: tuple[float, float] | None) -> str:
    if share is None or interval is None:
        return MISSING
    return f"{share:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def percent(share: float | None) -> str:
    """Rounded down, so that 100% means all, and a share below a floor never reads as the floor."""
    return MISSING if share is None else f"{math.floor(1000 * share + 1e-9) / 10:g}%"


def printable(text: str) -> str:
    """A name from a file or a server must not be able to send the terminal commands."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_table(title: str, rows: Sequence[Mapping[str, str]], notes: Iterable[str] = ()) -> None:
    """A column with nothing in it is left out."""
    headings = [heading for heading in rows[0] if any(row[heading] != MISSING for row in rows)] if rows else []
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(row[heading]) for heading in headings))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(printable(title), style="bold")
    console.print(table, *map(printable, notes), "", sep="\n")


def flag_notes(labelled: Iterable[tuple[str, Speed]]) -> list[str]:
    return [f"! {label}: {'; '.join(row.flags)}" for label, row in labelled if row.flags]


def flattened(row: BaseModel) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    computed = {name: getattr(row, name) for name in type(row).model_computed_fields}
    for name, value in (dict(row) | computed).items():
        match value:
            case Spread():
                cells |= {f"{name}_{part}": number for part, number in value}
            case dict():
                cells[name] = "; ".join(f"{key}: {number:g}" for key, number in value.items())
            case list():
                cells[name] = "; ".join(value)
            case _ if name == "interval":
                cells["interval_low"], cells["interval_high"] = value or (None, None)
            case _:
                cells[name] = value
    return cells


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # quoted, a semicolon starts no cell in any locale
    writer.writerows([*(row.keys() for row in rows[:1]), *(map(_cell, row.values()) for row in rows)])
    with replacing(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", errors="replace"))  # without the mark, Excel guesses wrongly


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # else it would run as a formula
    return float(f"{value:.6g}") if isinstance(value, float) else value
