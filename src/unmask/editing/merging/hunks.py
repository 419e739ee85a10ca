"""Cuts an update at the markers that are plain at sight."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from unmask.cancellation import check_cancelled
from unmask.editing.merging import comments, refusals
from unmask.editing.merging.lines import (
    Line,
    header_end,
    line_of,
    margin,
    outline,
    preamble_start,
    rows_of,
    shifted,
    unclosed,
    width,
)
from unmask.editing.merging.margins import in_the_files_indentation, with_lost_margin
from unmask.editing.merging.source import SourceFile

_MARKER = "# ..."
_FENCE = re.compile(r"(?:`{3,}|~{3,})[^`]*")
_OTHER_FORMAT = re.compile(r"@@ .*@@.*|@@|<{7} \w+|\*\*\* Begin Patch|diff --git .*")


@dataclass(frozen=True)
class Marker:
    """Stands for lines of the file."""

    indent: int
    removal: str | None = None  # its words, if they say that something was removed
    is_implied: bool = False  # the writer went straight on to another definition


class Hunk:
    """What stands between two markers. At the update's edge there may be none."""

    def __init__(self, rows: list[str]) -> None:
        self.rows = rows  # without their endings
        self.lines = outline(rows)
        self.before: Sequence[Marker] = ()
        self.after: Sequence[Marker] = ()

    def leaves_open(self, line: Line) -> bool:
        """Whether the marker after the hunk stands for the rest of the block that this line opens."""
        if line.end < len(self.lines) or not self.after or line.is_comment:
            return False
        last = self.lines[-1]
        if last.closes and last.parent is line:
            return last.opens
        is_deeper = self.after[0].indent > line.indent
        if line.text.startswith("<"):
            return (is_deeper or last is not line) and "</" not in line.text and not line.text.endswith("/>")
        return line.opens and (last is line or is_deeper or unclosed(line.text) > 0)

    def cut(self, markers: Mapping[int, Marker]) -> list["Piece"]:
        """Each marker takes the place of the line at its index, or, if implied, comes before it."""
        if not markers:
            return [self]
        pieces: list[Piece] = []
        start = 0
        for index, marker in sorted(markers.items()):
            row = self.lines[index].row
            pieces += [Hunk(self.rows[start:row]), marker]
            start = row if marker.is_implied else row + 1
        return [*pieces, Hunk(self.rows[start:])]


Piece = Hunk | Marker


def pieces_of(update: str, file: SourceFile) -> list[Piece]:
    rows = _without_file_name(_unfenced([row.rstrip("\r\n") for row in rows_of(update)], file), file)
    rows = in_the_files_indentation([part for row in rows for part in _without_inline_marker(row, file)], file)
    rows = _with_moved_bodies(rows, file)
    pieces: list[Piece] = []
    start = 0
    for number, marker in _markers(rows, file):
        pieces += [Hunk(with_lost_margin(rows[start:number], file)), marker]
        start = number + 1
    return [*pieces, Hunk(with_lost_margin(rows[start:], file))]


def markers_around(pieces: Sequence[Piece]) -> list[list[Marker]]:
    """Those before each hunk that holds anything, and then those after the last."""
    groups: list[list[Marker]] = [[]]
    for piece in pieces:
        if isinstance(piece, Marker):
            groups[-1].append(piece)
        elif piece.lines:
            groups.append([])
    return groups


def hunks_in(pieces: Sequence[Piece]) -> list[Hunk]:
    """Those that hold anything. Each is told of the markers on its two sides."""
    hunks = [piece for piece in pieces if isinstance(piece, Hunk) and piece.lines]
    for hunk, (before, after) in zip(hunks, itertools.pairwise(markers_around(pieces)), strict=True):
        hunk.before = before
        hunk.after = after
    return hunks


def _without_file_name(rows: list[str], file: SourceFile) -> list[str]:
    """Assistants head their code with a comment such as `// src/app.js`."""
    first = rows[0].strip() if rows else ""
    is_heading = comments.is_file_name(comments.wording(first) or "") and not file.with_text(first)
    return rows[is_heading:]


def _unfenced(rows: list[str], file: SourceFile) -> list[str]:
    """The code in Markdown fences, without the prose around it. In a file that has fences, only an outer one counts."""
    fences = [number for number, row in enumerate(rows) if _FENCE.fullmatch(row.rstrip())]
    filled = [number for number, row in enumerate(rows) if row.strip()]
    if not fences:
        return rows
    has_fences = any(_FENCE.fullmatch(line.text) for line in file.lines)
    opening = rows[fences[0]].strip()
    is_wrapped = fences[0] == filled[0] and fences[-1] == filled[-1] and len(fences) > 1
    if has_fences or not file.language:
        is_outer = opening.strip("`~") in ("md", "markdown") or not has_fences
        return rows[fences[0] + 1 : fences[-1]] if is_wrapped and is_outer else rows
    if any(file.with_text(row.strip()) for row in rows[: fences[0]]):  # the fence is inside the code
        return rows
    blocks = [rows[start + 1 : stop] for start, stop in zip(fences[::2], [*fences[1::2], len(rows)], strict=False)]
    return [row for block in blocks for row in [_MARKER, *block]][1:]


def _without_inline_marker(row: str, file: SourceFile) -> list[str]:
    """Puts the marker in `f() { /* ... */ }` on a row of its own."""
    check_cancelled()
    text = row.strip()
    if not text or file.with_text(text):
        return [row]
    if _OTHER_FORMAT.fullmatch(row.rstrip()):
        remedy = 'Send the changed code itself, with "... existing code ..." comments for the rest.'
        raise refusals.UnclearUpdateError(f"`{text[:40]}` makes it look like a patch", remedy)
    sides = None if comments.wording(text) else comments.around_inline_marker(text)
    if not sides:
        return [row]
    before, after = sides
    namesakes = [file.lines[place] for place in file.with_name(line_of(before)) or file.with_text(before)]
    if not any(old.end > old.index + 1 for old in namesakes):  # a stub, or a type such as `tuple[...]`
        return [row]
    return [margin(row) + before, f"{margin(row)}\t{_MARKER}", *([margin(row) + after] if after else [])]


def _markers(rows: Sequence[str], file: SourceFile) -> Iterator[tuple[int, Marker]]:
    """Those that are plain at sight."""
    for number, row in enumerate(rows):
        check_cancelled()
        text = row.strip()
        if comments.is_dots(text):
            if not _is_stub(rows, number, file):
                yield number, Marker(width(row))
            continue
        words = comments.wording(text) if text else None
        if words is None or (file.with_text(text) and "existing code" not in words.lower()):
            continue
        below = rows[number + 1] if number + 1 < len(rows) else ""
        stands_alone = not below.strip() or width(below) < width(row)
        is_stock = comments.is_marker_wording(words) and (stands_alone or not comments.may_explain(words))
        if is_stock or (comments.says_kept(words) and stands_alone and len(words.split()) < 9):
            yield number, Marker(width(row), words if comments.says_removed(words) else None)


def _is_stub(rows: Sequence[str], number: int, file: SourceFile) -> bool:
    """In Python, dots are also the body of a function that has none."""
    above = (row for row in reversed(rows[max(0, number - 8) : number]) if row.strip())
    header = next((row for row in above if width(row) < width(rows[number]) and row.strip()[0] != ")"), "")
    if not re.match(r"\s*(?:async )?(?:def|class) ", header):
        return False
    namesakes = [file.lines[place] for place in file.with_name(line_of(header + ":"))[:8]]
    if namesakes:
        return any(file.lines[old.end - 1].text == "..." for old in namesakes)
    return rows[number - 1].rstrip().endswith((":", '"""'))


def _with_moved_bodies(rows: list[str], file: SourceFile) -> list[str]:
    """Where definitions side by side change places, writes out each body that a marker stands for."""
    lines = outline(rows)
    known = {line: file.lines[places[0]] for line in lines if len(places := file.with_name(line)) == 1}
    runs: list[list[Line]] = []
    run_ending_at: dict[tuple[int, int], list[Line]] = {}
    for line in known:
        run = run_ending_at.pop((preamble_start(lines, line), line.indent), None)
        if run is None:
            runs.append(run := [])
        run.append(line)
        run_ending_at[line.end, line.indent] = run

    bodies: dict[int, list[str]] = {}
    markers = dict(_markers(rows, file))
    for run in runs:
        olds = sorted((known[line] for line in run), key=lambda old: old.index)
        if olds == [known[line] for line in run]:
            continue
        for line in run:
            body = [inner for inner in lines[header_end(lines, line) : line.end] if not inner.closes]
            if len(body) != 1 or not (body[0].row in markers or _is_new_comment(body[0], file)):
                continue
            if any(first.end < preamble_start(file.lines, second) for first, second in itertools.pairwise(olds)):
                raise refusals.moved(line, known[line])
            bodies[body[0].row] = _body(file, known[line], line.indent)
    return [own for number, row in enumerate(rows) for own in bodies.get(number, [row])]


def _is_new_comment(line: Line, file: SourceFile) -> bool:
    words = comments.wording(line.text)
    return words is not None and not comments.says_removed(words) and not file.with_text(line.text)


def _body(file: SourceFile, header: Line, indent: int) -> list[str]:
    last = file.lines[header.end - 1]
    stop = header.end - (last.is_bare and last.parent is header)
    rows = file.rows[file.row_after(header_end(file.lines, header)) : file.row_after(stop)]
    return [shifted(row.rstrip("\r\n"), indent - header.indent, file.uses_tabs) for row in rows]
