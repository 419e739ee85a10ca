"""Puts the merged file together. Whatever the update leaves out or repeats is copied from the file, byte for byte."""

from collections.abc import Sequence

from unmask.cancellation import check_cancelled
from unmask.editing.merging.checks import is_unchanged
from unmask.editing.merging.lines import Line, ending, shifted
from unmask.editing.merging.source import SourceFile
from unmask.editing.merging.spans import Span, Wrap


def splice(file: SourceFile, spans: Sequence[Span], removed: Sequence[range], newline: str) -> list[str]:
    """The merged file's rows."""
    writer = _Writer(file, newline, takes_trailing_spaces=not removed and all(is_unchanged(file, own) for own in spans))
    changes: list[Span | range] = [*spans, *removed]
    for change in sorted(changes, key=lambda own: (own.start, own.stop)):
        check_cancelled()
        if isinstance(change, range):
            writer.remove(change)
        elif change.hunk.lines:
            writer.replace(change)
    writer.copy_to(len(file.rows))
    return writer.rows


class _Writer:
    def __init__(self, file: SourceFile, newline: str, takes_trailing_spaces: bool) -> None:
        """Writers drop trailing spaces unawares. That is an edit only in an update that makes no other."""
        self._file = file
        self._newline = newline
        self._takes_trailing_spaces = takes_trailing_spaces
        self._row = 0  # the file's rows before this one are dealt with
        self.rows: list[str] = []

    def copy_to(self, row: int) -> None:
        self.rows += self._file.rows[self._row : row]
        self._row = max(self._row, row)

    def remove(self, lines: range) -> None:
        """With the blank rows after them, or before them where they end their block."""
        file = self._file
        is_last = lines.stop == len(file.lines) or file.lines[lines.stop].indent < file.lines[lines.start].indent
        is_attached = lines.start and file.row_after(lines.start) == file.row_before(lines.start)
        if is_last or (is_attached and file.lines[lines.start - 1].indent >= file.lines[lines.start].indent):
            self.copy_to(file.row_after(lines.start))
            while self.rows and not self.rows[-1].strip():
                self.rows.pop()
            self._row = max(self._row, file.row_after(lines.stop))
        else:
            self.copy_to(file.row_before(lines.start))
            self._row = max(self._row, file.row_before(lines.stop))

    def replace(self, span: Span) -> None:
        file = self._file
        if span.start == span.stop:
            self._insert(span)
        else:
            self._lead_in(span)
            self._write(span)
            self._lead_out(span)
        if span.wrap:
            self._indent(span.stop, span.wrap)
        self._row = max(self._row, file.row_after(span.stop))

    def _insert(self, span: Span) -> None:
        """New lines between two of the file's are set off as the file sets those off, or else as the update does."""
        file = self._file
        hunk = span.hunk
        first = hunk.lines[0]
        last = hunk.lines[-1]
        self.copy_to(file.row_after(span.start))
        blank = file.row_before(span.start) - self._row
        is_apart = any(line.defines or line.is_preamble for line in hunk.lines)
        if self.rows and not first.closes:
            self.rows += [self._newline] * (first.row or blank * (is_apart or not hunk.before))
        self.rows += [row + self._newline for row in hunk.rows[first.row : last.row + 1]]
        following = file.lines[span.start] if span.start < len(file.lines) else None
        if following and not hunk.before:
            self._row += blank
        if following and not following.closes and (not hunk.before or (is_apart and not blank)):
            self.rows += [self._newline] * (len(hunk.rows) - last.row - 1)

    def _lead_in(self, span: Span) -> None:
        lines = span.hunk.lines
        if span.added_before and span.start:
            self.copy_to(self._file.row_after(span.start))
            inner = lines[span.added_before].row - lines[span.added_before - 1].row - 1
            head = next((line for line in lines[: span.added_before] if not line.is_preamble), lines[0])
            is_deeper = head.indent > lines[span.added_before].indent
            outer = lines[0].row or (head.defines and is_deeper and inner > 0)
            self._space(span.start, outer, inner, (head.defines or lines[0].is_preamble) and not is_deeper, head)
        self.copy_to(self._file.row_before(span.start))

    def _lead_out(self, span: Span) -> None:
        lines = span.hunk.lines
        if not span.added_after or span.stop == len(self._file.lines):
            return
        following = self._file.lines[span.stop]
        first = lines[-span.added_after]
        head = lines[-1].ancestor_at(following.indent) or lines[-1].outermost()
        inner = first.row - lines[first.index - 1].row - 1 if first.index else 0
        outer = 0 if following.closes else len(span.hunk.rows) - lines[-1].row - 1
        is_apart = head.defines or head.index < first.index or following.defines or following.indent < first.indent
        self._space(span.stop, outer, inner, is_apart, head)

    def _space(self, index: int, outer: int, inner: int, is_apart: bool, head: Line) -> None:
        """Writes the blank rows between added lines and the file's, where those meet just before line `index`.

        The hunk has `outer` blank rows there, which may only set off its marker, and `inner` on the lines' other side.
        """
        blank = self._file.row_before(index) - self._row
        if blank and inner >= blank and not is_apart:  # the hunk has the file's blank rows itself
            self._row += blank - min(blank, outer)
        elif not blank and (inner or head.opens):
            self.rows += [self._newline] * outer

    def _write(self, span: Span) -> None:
        """Writes the hunk, taking the file's own bytes for the rows that it has too."""
        rows = span.hunk.rows
        start = span.hunk.lines[0].row
        stops = [(new.row + 1, old.row + 1) for new, old in span.anchors]
        for new_stop, old_stop in [*stops, (span.hunk.lines[-1].row + 1, self._file.row_after(span.stop))]:
            olds = self._file.rows[self._row : old_stop]
            unused: dict[str, list[str]] = {}
            for old in reversed(olds):
                unused.setdefault(old.rstrip(), []).append(old)
            for row in rows[start:new_stop]:
                same = unused.get(row.rstrip())
                self.rows.append(self._kept(row, same.pop()) if same else row + self._newline)
            start = new_stop
            self._row = max(self._row, old_stop)

    def _kept(self, row: str, old: str) -> str:
        is_edited = self._takes_trailing_spaces or (row.strip() and row != row.rstrip())
        return row + ending(old) if is_edited else old

    def _indent(self, start: int, wrap: Wrap) -> None:
        file = self._file
        for line in file.lines[start : wrap.stop]:
            self.copy_to(line.row)
            row = file.rows[line.row]
            self.rows.append(row if line.in_string else shifted(row, wrap.columns, file.uses_tabs))
            self._row = line.row + 1
