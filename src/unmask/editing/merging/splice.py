"""Puts the merged file together. Whatever the update leaves out or repeats is copied from the file, byte for byte."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from unmask.editing.merging.anchors import Anchors, find_anchors
from unmask.editing.merging.hunks import Hunk, hunks_of, is_whole_file
from unmask.editing.merging.joins import Join, Joiner
from unmask.editing.merging.outline import Line, Original, rows_of
from unmask.editing.merging.places import in_file_order, place_for

_BOM = "\ufeff"
_MAX_WARNINGS = 5


@dataclass(frozen=True, eq=False)
class Doubt:
    """Lines of the file beside a hunk, which the hunk may or may not replace."""

    text: str
    rival: str  # the hunk's own lines at that end
    likely_replaced: bool
    row: int


@dataclass(frozen=True)
class Merge:
    pieces: Sequence[str | Doubt]
    warnings: Sequence[str]
    unended: bool  # the file's last row has no line ending

    @property
    def doubts(self) -> list[Doubt]:
        return [piece for piece in self.pieces if isinstance(piece, Doubt)]

    def text(self, replaced: Collection[Doubt]) -> str:
        text = "".join(
            piece if isinstance(piece, str) else piece.text * (piece not in replaced) for piece in self.pieces
        )
        return text.removesuffix("\n").removesuffix("\r") if self.unended else text


def merge(file: str, update: str) -> Merge:
    rows = rows_of(file.removeprefix(_BOM))
    newline = _ending(rows[0]) if rows and _ending(rows[0]) else "\r\n" if "\r\n" in update else "\n"
    unended = not _ending(rows[-1] if rows else update)
    if rows and unended:
        rows[-1] += newline
    original = Original(rows)
    hunks = in_file_order(original, hunks_of(update.removeprefix(_BOM), original))
    anchors = find_anchors(original, hunks)

    splicer = _Splicer(original, newline)
    limit, limits = len(original.lines), {}
    for hunk in reversed(hunks):
        limits[hunk] = limit
        limit = anchors[hunk][0][1].index if anchors[hunk] else limit
    for hunk in hunks:
        splicer.add(hunk, anchors[hunk], limits[hunk])
    splicer.copy_to(len(rows))
    pieces: list[str | Doubt] = []
    for certain, run in itertools.groupby(
        [_BOM * file.startswith(_BOM), *splicer.pieces], lambda p: isinstance(p, str)
    ):
        own = list(run)
        pieces += ["".join(map(str, own))] if certain else own
    return Merge(pieces, splicer.warnings, unended)


def _ending(row: str) -> str:
    return row[len(row.rstrip("\r\n")) :]


class _Splicer:
    def __init__(self, original: Original, newline: str) -> None:
        self._original = original
        self._old = original.lines
        self._newline = newline
        self._row = 0  # the file's rows before this one are dealt with
        self._line = 0  # and so are its lines before this one
        self.pieces: list[str | Doubt] = []
        self.warnings: list[str] = []

    def add(self, hunk: Hunk, anchors: Anchors, limit: int) -> None:
        joiner = Joiner(self._original, hunk, range(self._line, limit))
        if not anchors and (anchors := joiner.revised_line()):
            new, old = anchors[0]
            if not new.subject or new.subject != old.subject:
                self._warn(f"{new.text[:40]!r} has no context; it was read as the new version of line {old.row + 1}.")
        if not anchors:
            place, sure = place_for(self._original, hunk, joiner)
            self._insert(hunk, place)
            if not sure:
                self._warn(
                    f"Nothing says where {hunk.lines[0].text[:40]!r} goes; it follows line {self._after(place)}."
                )
            return
        opening, ending = joiner.opening(*anchors[0]), joiner.ending(*anchors[-1])
        if ending.perhaps - opening.perhaps < len(self._old) and is_whole_file(hunk, self._original):
            self._warn("The update leaves out the file's beginning or end, which was kept.")
        self._open(hunk, anchors[0], opening)
        new_row, old_row = hunk.lines[0].row, self._row
        for new, old in anchors:
            self._write(hunk.rows[new_row : new.row + 1], self._original.rows[old_row : old.row + 1])
            new_row, old_row = new.row + 1, old.row + 1
        self._row = self._after(ending.sure)
        self._write(hunk.rows[new_row : hunk.lines[-1].row + 1], self._original.rows[old_row : self._row])
        self._end(hunk, anchors[-1], ending)

    def copy_to(self, row: int) -> None:
        self.pieces.append("".join(self._original.rows[self._row : row]))
        self._row = max(self._row, row)

    def _open(self, hunk: Hunk, anchor: tuple[Line, Line], join: Join) -> None:
        new, old = anchor
        if join.perhaps == old.index and new.index and old.index:
            self.copy_to(self._after(old.index))
            inner = new.row - hunk.lines[new.index - 1].row - 1
            first = next((line for line in hunk.lines[: new.index] if not line.is_preamble), hunk.lines[0])
            apart = first.defines or hunk.lines[0].is_preamble
            outer = hunk.lines[0].row or (first.defines and first.indent > new.indent and inner > 0)
            self._space(old.index, outer, inner, apart and first.indent <= new.indent, first.opens)
        else:
            self.copy_to(self._before(join.perhaps))
            self._doubt(hunk.rows[: new.row], join, self._before(join.sure))

    def _end(self, hunk: Hunk, anchor: tuple[Line, Line], join: Join) -> None:
        new, old = anchor
        if join.sure == old.index + 1 < len(self._old) and (added := hunk.lines[new.index + 1 :]):
            last = added[-1].ancestor(self._old[join.sure].indent)
            outer = 0 if self._old[join.sure].closes else len(hunk.rows) - added[-1].row - 1
            self._space(
                join.sure, outer, added[0].row - new.row - 1, last.defines or last.index <= new.index, last.opens
            )
        self._doubt(hunk.rows[new.row + 1 :], join, self._after(join.perhaps))
        self._line = join.perhaps

    def _space(self, index: int, outer: int, inner: int, apart: bool, is_block: bool) -> None:
        """Writes the blank rows between added lines and the file's, where those meet just before line `index`.

        The hunk has `outer` blank rows there, which may only set off its marker, and `inner` on the lines' other side.
        """
        blank = self._before(index) - self._row
        if blank and inner >= blank and not apart:  # the hunk has the file's blank rows itself
            self._row += blank - min(blank, outer)
        elif not blank and (inner or is_block):
            self.pieces.append(self._newline * outer)
        self.copy_to(self._before(index))

    def _write(self, new: Sequence[str], old: Sequence[str]) -> None:
        """Writes rows of the hunk, taking the file's own bytes for those that it has too."""
        unused: dict[str, list[str]] = {}
        for row in reversed(old):
            unused.setdefault(row.rstrip(), []).append(row)
        newline = _ending(old[-1]) if old else self._newline
        self.pieces += [same.pop() if (same := unused.get(row.rstrip())) else row + newline for row in new]

    def _doubt(self, rival: Sequence[str], join: Join, stop: int) -> None:
        if stop > self._row:
            text = "".join(self._original.rows[self._row : stop])
            self.pieces.append(Doubt(text, "\n".join(rival), join.likely, self._row))
            self._row = stop

    def _insert(self, hunk: Hunk, index: int) -> None:
        first, last = hunk.lines[0], hunk.lines[-1]
        self.copy_to(self._after(index))
        blank, apart = self._before(index) - self._row, any(line.defines for line in hunk.lines)
        if any(self.pieces[-2:]):
            self.pieces.append(self._newline * (max(first.row, blank) if apart else first.row * bool(blank)))
        self._write(hunk.rows[first.row : last.row + 1], ())
        if not blank and index < len(self._old) and not self._old[index].closes and (apart or not index):
            self.pieces.append(self._newline * (len(hunk.rows) - last.row - 1))
        self._line = index

    def _warn(self, warning: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(warning)

    def _before(self, index: int) -> int:
        """The row of a line, past the blank ones before it."""
        return self._old[index].row if index < len(self._old) else len(self._original.rows)

    def _after(self, index: int) -> int:
        """The row that follows the first `index` lines."""
        return self._old[index - 1].row + 1 if index else 0
