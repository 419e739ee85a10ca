"""The files that are ranked: results and CSVs, told apart by their content."""

from collections.abc import Sequence
from pathlib import Path

from unmask.measure.files import read_file
from unmask.measure.rank.entry import RankEntry, entries_of
from unmask.measure.rank.sheet import read_sheet
from unmask.measure.results import parse_result

PUBLISHED = Path(__file__).with_name("published.csv")
_MAX_FILE_BYTES = 256 << 20


def read_entries(paths: Sequence[Path]) -> list[RankEntry]:
    """A row that is given twice counts once."""
    entries: list[RankEntry] = []
    for path in paths:
        is_json = path.suffix.lower() == ".json"
        text = read_file(path, _MAX_FILE_BYTES, legacy=None if is_json else "cp1252")  # Excel's plain CSV
        entries += (
            entries_of(parse_result(text, path)) if is_json or text.lstrip()[:1] == "{" else read_sheet(text, path)
        )
    return list({repr(entry): entry for entry in entries}.values())
