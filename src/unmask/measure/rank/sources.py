"""The files that are ranked: results and CSVs, told apart by their content."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.measure.files import read_file
from unmask.measure.rank.entry import RankEntry, entries_of
from unmask.measure.rank.result_sheet import OWN_COLUMN, read_result_sheet
from unmask.measure.rank.sheet import read_sheet
from unmask.measure.records import MAX_LINES_ABOVE, column_name
from unmask.measure.results import parse_result

PUBLISHED = Path(__file__).with_name("published.csv")


def read_entries(paths: Sequence[Path]) -> list[RankEntry]:
    """A row that is given twice counts once. Of a result and its CSV, the result is taken: it has the answers."""
    entries: dict[object, RankEntry] = {}
    for path in paths:
        for entry in _read(path):
            key = (entry.source, entry.model, entry.workload) if entry.measured else repr(entry)
            if key not in entries or path.suffix.lower() == ".json":
                entries[key] = entry
    return _named_apart(list(entries.values()))


def _read(path: Path) -> list[RankEntry]:
    is_json = path.suffix.lower() == ".json"
    text = read_file(path, legacy=None if is_json else "cp1252")  # Excel's plain CSV
    if is_json or text.lstrip().startswith("{"):
        return entries_of(parse_result(text, path))
    top = "\n".join(text.split("\n", MAX_LINES_ABOVE)[:MAX_LINES_ABOVE])
    names = set(map(column_name, re.split(r'[\n",;\t|]', top)))
    if "unranked_because" in names:
        raise UnmaskError(f"{path} is itself a ranking; name the files that it was made from.")
    return read_result_sheet(text, path) if OWN_COLUMN in names else read_sheet(text, path)


def _named_apart(entries: list[RankEntry]) -> list[RankEntry]:
    """Where one name stands for several artifacts, each gets its own, so that no line or colour joins them."""
    artifacts = defaultdict(set)
    for entry in entries:
        if artifact := _artifact(entry):
            artifacts[entry.model].add(artifact)
    return [
        dataclasses.replace(entry, model=f"{entry.model} [{_artifact(entry)}]")
        if len(artifacts[entry.model]) > 1 and _artifact(entry)
        else entry
        for entry in entries
    ]


def _artifact(entry: RankEntry) -> str | None:
    row = entry.measured
    if not row or not row.samples or row.artifacts:
        return None
    return " ".join(filter(None, [row.model, row.system_fingerprint]))
