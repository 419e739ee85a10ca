"""Reads a CSV of published figures, as people and spreadsheets save it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from unmask.errors import UnmaskError
from unmask.measure.rank import cells
from unmask.measure.rank.entry import RankEntry, Tier
from unmask.measure.records import MAX_LINES_ABOVE, SEPARATORS

MAX_ROWS = 10_000

Value = TypeVar("Value")
Row = dict[str, str]

# Each column's headings, in lower case and without anything but letters.
_HEADINGS = {
    "model": "model(name)?",
    "first_answer_s": "((timeto)?firstanswer|ttft)(s|sec|seconds|ms)?",
    "output_tok_s": "(output)?(speed|rate)?((t|tok|tokens)(per)?(s|sec|second)|tps|speed|rate)",
    "hardware": "hardware",
    "workload": "workload",
    "timing_boundary": "(timing)?boundary",
    "evidence_tier": "(evidence)?tier",
    "access": "access",
    "date": "date",
    "source": "source|feed",
}
# These count only where no heading above does: beside one, they mean something else.
_LOOSE_HEADINGS = {
    "first_answer_s": "(median)?((timeto)?first(token|chunk)(latency)?)(s|sec|seconds|ms)?",
    "output_tok_s": "(median)?(output)?throughput((t|tok|tokens)(per)?(s|sec|second)|tps)?",
}
_SUMMARY = re.compile(r"((grand |sub)?total|sum|average|mean|median):?")  # a spreadsheet's own rows
_COMMENT = re.compile(r"#(?!\d|N/A$|[A-Z/0]+[!?]$)")  # but not a place, nor a spreadsheet's error
_TIERS: dict[Tier, str] = {
    "shared measurement": "shared( measurement| hosted runtime)?",
    "provider report": "provider( performance)?( report)?",
    "paper": "(research )?paper",
    "description only": "(description( only)?|hands.on test|unsourced claim)?",
}


def read_sheet(text: str, path: Path) -> list[RankEntry]:
    separator, header_line, header = _find_header(text, path)
    rows = dict(itertools.islice(_rows(text, separator, header_line, header, path), MAX_ROWS + 1))
    if not 0 < len(rows) <= MAX_ROWS:
        raise UnmaskError(f"{path} holds {f'over {MAX_ROWS}' if rows else 'no'} rows; give it 1 to {MAX_ROWS}.")
    figures = [row[column] for row in rows.values() for column in ("first_answer_s", "output_tok_s")]
    marks = cells.decimal_marks(figures) or ({"."} if separator == "," else set())
    orders = cells.day_orders(row["date"] for row in rows.values())
    headings = dict(zip(_columns(header), header, strict=True))
    unit = "ms" if _letters(headings.get("first_answer_s", "")).endswith("ms") else "s"

    def entry(line: int, row: Row) -> RankEntry:
        def read(column: str, reader: Callable[[str], Value]) -> Value:
            try:
                return reader(row[column])
            except cells.CellError as error:
                raise UnmaskError(f"Line {line} of {path}: the {column} {row[column]!r:.60} {error}.") from None

        tier = read("evidence_tier", _tier)
        rate = read("output_tok_s", lambda cell: cells.rate(cell, marks) if cell else None)
        bound = re.match(r"(lower|upper) bound", cells.plain(row["timing_boundary"]))
        if rate and bound:
            rate = replace(rate, bound=">" if bound[1] == "lower" else "<")
        label = cells.plain(row["evidence_tier"])
        return RankEntry(
            model=read("model", _name),
            tier=tier,
            source=row["source"],
            first_answer=read("first_answer_s", lambda cell: cells.seconds(cell, marks, unit) if cell else None),
            rate=rate,
            workload=row["workload"],
            boundary=row["timing_boundary"],
            hardware=row["hardware"],
            access=row["access"],
            date=read("date", lambda cell: cell and cells.date(cell, orders)),
            note=label if tier == "description only" and label not in tier else "",
        )

    return list(itertools.starmap(entry, rows.items()))


def _find_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """The first line that names the model's column and another. It also shows the separator."""
    for number, line in enumerate(text.split("\n", MAX_LINES_ABOVE)[:MAX_LINES_ABOVE], 1):
        for separator in SEPARATORS:
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            known = list(filter(None, _columns(header)))
            if "model" in known and len(known) > 1:
                if twice := [column for column in known if known.count(column) > 1]:
                    raise UnmaskError(f"Line {number} of {path} has two columns for {twice[0]}; keep one.")
                if not {"first_answer_s", "output_tok_s"} & set(known):
                    raise UnmaskError(f"Line {number} of {path} names no first_answer_s or output_tok_s; add one.")
                return separator, number, header
    raise UnmaskError(f"{path} has no header; begin it with a line like {','.join(_HEADINGS)}.")


def _rows(text: str, separator: str, header_line: int, header: list[str], path: Path) -> Iterator[tuple[int, Row]]:
    columns = _columns(header)
    body = text.split("\n", header_line)[header_line:]
    # Blanks after a closing quote are harmless, but strict reading, which catches an unclosed quote, would refuse them.
    tidy = re.sub(rf'" +(?=[{re.escape(separator)}\n]|\Z)', '"', "".join(body).rstrip("\x1a"))
    reader = csv.reader(io.StringIO(tidy), delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    width = None
    try:
        for record in reader:
            own = [" ".join(cell.split()) for cell in record]
            is_note = len(own) == 1 or (own and _COMMENT.match(own[0]))
            if any(own) and not is_note and _columns(own[: len(header)]) != columns:
                width = width or len(own)  # a stray separator may end every row, but not only some
                if any(own[len(header) :]) or len(own) > max(width, len(header)):
                    remedy = f"put quotes around any cell that holds {separator!r}"
                    raise UnmaskError(f"Line {line} of {path} has more cells than the header; {remedy}.")
                given = {column: cell for column, cell in zip(columns, own, strict=False) if not cells.is_missing(cell)}
                row = {column: given.get(column, "") for column in _HEADINGS}
                # A name beside "n/a" is a model of which nothing is known, and is listed.
                filled = {column for column, cell in zip(columns, own, strict=False) if cell}
                is_heading = filled <= {"model"} or not any(row.values())
                if not is_heading and not _SUMMARY.fullmatch(cells.plain(row["model"])):
                    yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UnmaskError(f"Line {line} of {path} has a stray quote or a huge cell ({error}).") from None


def _columns(header: list[str]) -> list[str | None]:
    exact = [_column(heading, _HEADINGS) for heading in header]
    loose = {column: pattern for column, pattern in _LOOSE_HEADINGS.items() if column not in exact}
    return [column or _column(heading, loose) for column, heading in zip(exact, header, strict=True)]


def _column(heading: str, patterns: dict[str, str]) -> str | None:
    letters = _letters(heading)
    return next((column for column, pattern in patterns.items() if re.fullmatch(pattern, letters)), None)


def _letters(heading: str) -> str:
    return re.sub(r"[^a-z]", "", heading.lower())


def _name(cell: str) -> str:
    if not cell:
        raise cells.CellError("is empty; name the model")
    return cell


def _tier(cell: str) -> Tier:
    for tier, pattern in _TIERS.items():
        if re.fullmatch(pattern, cells.plain(cell).replace("_", " ")):
            return tier
    raise cells.CellError(f"is no tier; write one of {', '.join(_TIERS)}")
