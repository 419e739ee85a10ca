"""The rows of a user's file, each with its line: JSON Lines, a JSON list, CSV, or a line of text a row."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.measure.files import read_file
from unmask.measure.sse import Json

SEPARATORS = ",;\t|"
MAX_LINES_ABOVE = 50  # a header
_MAX_NESTING = 100

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([{\]]|".*"\s*[,\]]))')
_JSON_LINE = re.compile(r'^[ \t]*\{\s*"[^"\n]*"\s*:', re.MULTILINE)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class FileRow:
    path: Path
    line: int
    fields: Json  # by `column_name`, and without the empty ones
    separator: str = ""  # of a CSV, in which every field is text

    def error(self, fault: str) -> UnmaskError:
        return _error(self.path, self.line, fault)


def read_rows(path: Path, key_columns: Collection[str], text_column: str | None = None) -> list[FileRow]:
    """A CSV's header names one of the `key_columns`. With a `text_column`, a row may be bare text."""
    text = read_file(path).rstrip("\x1a")
    suffix = path.suffix.lower()
    if not text.strip():
        rows = []
    elif _JSON_START.match(text) or suffix in (".json", ".jsonl", ".ndjson"):
        rows = [_json_row(path, line, value, text_column) for line, value in _json_values(text, path)]
    elif text_column and suffix not in (".csv", ".tsv") and not _find_header(text, key_columns, max_lines=1):
        rows = list(_text_rows(text, path, text_column))
    else:
        rows = list(csv_rows(text, path, key_columns))
    if not rows:
        raise UnmaskError(f"{path} holds no rows.")
    return rows


def column_name(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def parse_json(text: str) -> Any:
    """Raises ValueError for whatever could not be sent on as JSON."""
    try:
        return _sendable(_DECODER.decode(text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def csv_rows(text: str, path: Path, key_columns: Collection[str]) -> Iterator[FileRow]:
    found = _find_header(text, key_columns, MAX_LINES_ABOVE)
    if not found:
        raise UnmaskError(f"{path} is neither JSON nor a CSV whose header names {' or '.join(key_columns)}.")
    header_line, separator, header = found
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise _error(path, header_line, f"names the column {max(named, key=named.count)!r:.60} twice")
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    body = itertools.islice(io.StringIO(text), header_line, None)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() and not name for name, cell in itertools.zip_longest(header, cells, fillvalue="")):
                remedy = f"name its column, or put quotes around any cell that holds {separator!r}"
                raise _error(path, line, f"has a cell under no heading; {remedy}")
            fields = {name: cell.strip() for name, cell in zip(header, cells, strict=False) if cell.strip()}
            if fields and list(map(column_name, cells)) != header:
                yield FileRow(path, line, fields, separator)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise _error(path, line, f"has a stray quote ({error})") from None


def _find_header(text: str, key_columns: Collection[str], max_lines: int) -> tuple[int, str, list[str]] | None:
    """Its line, separator and names."""
    lines = ((number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip())
    for number, line in itertools.islice(lines, max_lines):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            header = list(map(column_name, cells))
            if any(name in key_columns for name in header):
                return number, separator, header
    return None


def _text_rows(text: str, path: Path, column: str) -> Iterator[FileRow]:
    for line, content in enumerate(text.split("\n"), 1):
        if _JSON_LINE.match(content):
            raise _error(path, line, "is JSON, but the file begins as plain text; keep to one of the two")
        if content.strip():
            yield FileRow(path, line, {column: content.strip()})


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """The values of one list, or values one after another, on a line each or not."""
    text = text.rstrip()
    at = len(text) - len(text.lstrip())
    end = len(text)
    if text[at] == "[" and text[-1] == "]":
        at += 1
        end -= 1
    line = 1
    counted = 0
    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        assert gap
        start = gap.end()
        if start >= end:
            return
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, at = _DECODER.raw_decode(text, start)
            yield line, _sendable(value)
        except json.JSONDecodeError as error:
            raise _error(path, line, f"is not valid JSON ({error})") from None
        except (ValueError, RecursionError) as error:
            raise _error(path, line, f"is not valid JSON ({error!s:.80})") from None


def _json_row(path: Path, line: int, value: Any, text_column: str | None) -> FileRow:
    if text_column and isinstance(value, str):
        value = {text_column: value}
    if not isinstance(value, dict):
        raise _error(path, line, "is not a JSON object")
    names = list(map(column_name, value))
    if len(set(names)) < len(names):
        raise _error(path, line, "gives a field twice, in two spellings")
    return FileRow(path, line, {name: own for name, own in zip(names, value.values(), strict=True) if own is not None})


def _sendable(value: Any) -> Any:
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # half of a surrogate pair is not text
    level = [value]
    for _ in range(_MAX_NESTING):
        containers = (own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list))
        level = list(itertools.chain.from_iterable(containers))
        if not level:
            return value
    raise ValueError(f"it is nested more than {_MAX_NESTING} deep")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    fields: Json = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"it gives {name!r:.40} twice")
        fields[name] = value
    return fields


def _error(path: Path, line: int, fault: str) -> UnmaskError:
    return UnmaskError(f"Line {line} of {path} {fault}.")


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
