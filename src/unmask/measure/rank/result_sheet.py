"""Reads back the CSV that `bench` or `eval` wrote beside its result, also after a spreadsheet has saved it."""

import re
from pathlib import Path

from pydantic import ValidationError

from unmask.measure.rank import cells
from unmask.measure.rank.entry import RankEntry, measured_entry
from unmask.measure.records import FileRow, csv_rows
from unmask.measure.results import BenchRow, ScoreRow
from unmask.measure.sse import Json

OWN_COLUMN = "tokens_per_s_p50"
_SPREADS = ("first_answer_s", "completion_s", "tokens_per_s")
_TEXTS = ("name", "model", "system_fingerprint", "workload", "task", "protocol")
_LISTS = ("flags", "artifacts")


def read_result_sheet(text: str, path: Path) -> list[RankEntry]:
    rows = list(csv_rows(text, path, [OWN_COLUMN]))
    orders = cells.day_orders(row.fields.get("date", "") for row in rows)
    return [_entry(row, orders) for row in rows]


def _entry(row: FileRow, day_orders: set[str]) -> RankEntry:
    given = {name: re.sub(r"^'(?=\s*[=+@-])", "", cell) for name, cell in row.fields.items()}  # our guard on formulas
    kind: type[BenchRow | ScoreRow] = ScoreRow if "task" in given else BenchRow

    def number(name: str) -> str | None:
        cell = given.get(name)
        return cell.replace(",", ".") if cell and row.separator != "," else cell

    fields: Json = {name: number(name) for name in kind.model_fields}
    fields |= {name: given.get(name) for name in _TEXTS}
    fields |= {name: given[name].split("; ") if name in given else [] for name in _LISTS}
    fields |= {name: {"p50": number(f"{name}_p50"), "p95": number(f"{name}_p95")} for name in _SPREADS}
    fields["setbacks"] = dict(re.findall(r"([^;\s][^;]*): (\d+)", given.get("setbacks", "")))
    fields["details"] = {}  # nothing is ranked by them
    if "interval_low" in given:
        fields["interval"] = number("interval_low"), number("interval_high")
    try:
        date = cells.date(given["date"], day_orders) if "date" in given else ""
        measured = kind.model_validate(fields)
    except cells.CellError as error:
        raise row.error(f"has a date that {error}") from None
    except ValidationError as error:
        raise row.error(f"has no valid {'_'.join(map(str, error.errors()[0]['loc']))}") from None
    run = given.get("run", f"in {row.path}")
    return measured_entry(measured, run, date, given.get("url", ""), given.get("hardware", ""))
