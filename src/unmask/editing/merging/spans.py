"""The stretch of the file that a hunk takes the place of, found by walking outwards from its anchors."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unmask.cancellation import check_cancelled
from unmask.editing.merging import refusals
from unmask.editing.merging.anchors import Anchor
from unmask.editing.merging.hunks import Hunk
from unmask.editing.merging.lines import Line, header_end, words_of
from unmask.editing.merging.revisions import (
    Kinship,
    Statement,
    kinship,
    replaced_count,
    statements_before,
    statements_from,
)
from unmask.editing.merging.source import SourceFile

_FUNCTION = re.compile(r"(?:async )?def ")
_REACH = 12  # statements of the file that are compared with the new ones
_COMPARED = 200  # lines


@dataclass
class Span:
    hunk: Hunk
    anchors: list[Anchor]
    start: int  # among the file's lines
    stop: int
    added_before: int = 0  # the hunk's first lines, which replace nothing
    added_after: int = 0  # and its last ones
    wrap: "Wrap | None" = None


@dataclass
class Wrap:
    """A new block that a hunk leaves open, and that takes in the file's lines after it."""

    header: Line
    columns: int  # by which it indents them
    stop: int  # at most the end of the block that they were in
    is_whole: bool  # it begins where that block does

    def closing_span(self, file: SourceFile, hunk: Hunk, room: range) -> Span:
        """For a hunk that ends the new block, and has none of the file's lines to say where."""
        shows_the_end = any(line.indent < self.header.indent for line in hunk.lines)
        marker_follows = bool(hunk.after) and hunk.after[0].indent >= self.header.indent
        if self.stop > room.stop or not (shows_the_end or (self.is_whole and not marker_follows)):
            raise refusals.no_place(hunk.lines[0])
        span = Span(hunk, [], self.stop, self.stop)
        _Forwards(file, span, room.stop).walk(_past_clauses(hunk.lines, hunk.lines[0]))
        return span

    def end_at(self, file: SourceFile, span: Span, following: Span | None) -> None:
        """Ends it where the next hunk begins, if that is in the same block."""
        is_inside = following is not None and following.start < self.stop
        if following and is_inside and following.hunk.lines and following.hunk.lines[0].indent <= self.header.indent:
            self.stop = following.start
        elif is_inside or any(marker.indent == self.header.indent for marker in span.hunk.after):
            raise refusals.endless_block(self.header)
        if self.stop <= span.stop or file.lines[self.stop - 1].ancestor_at(self.header.indent) is None:
            raise refusals.endless_block(self.header)


def span_of(file: SourceFile, hunk: Hunk, anchors: Sequence[Anchor], room: range, wrapper: Line | None = None) -> Span:
    """With a `wrapper`, the hunk opens by closing that block, which the file lacks."""
    span = Span(hunk, list(anchors), anchors[0].old.index, anchors[-1].old.index + 1)
    _Backwards(file, span, room.start).walk(_past_clauses(hunk.lines, hunk.lines[0]) if wrapper else 0)
    forwards = _Forwards(file, span, room.stop)
    forwards.walk(forwards.enter(*anchors[-1]))
    return span


def span_at(file: SourceFile, hunk: Hunk, index: int, room: range) -> Span:
    """For a hunk with none of the file's lines, which comes just before one, or at the end."""
    span = Span(hunk, [], index, index, added_before=len(hunk.lines))
    if hunk.before and hunk.lines[-1].outermost().indent == hunk.lines[0].indent:
        news = list(statements_before(hunk.lines, 0, len(hunk.lines), hunk.lines[0].indent))
        olds = _nearest(statements_before(file.lines, room.start, index, hunk.lines[0].indent))
        gone, _ = replaced_count(file, news, olds)
        if gone:
            span.start = olds[gone - 1][0].index
            span.added_before = 0
            return span
    _Forwards(file, span, room.stop).walk(0)
    if span.stop > span.start:
        span.added_before = 0
    return span


class _Backwards:
    """From the first anchor to the hunk's first line."""

    def __init__(self, file: SourceFile, span: Span, limit: int) -> None:
        self._file = file
        self._span = span
        self._lines = span.hunk.lines
        self._limit = limit

    def walk(self, first: int) -> None:
        new, old = self._span.anchors[0]
        at = new.index
        if new.indent != old.indent and not new.parent and not (at and self._lines[at - 1].indent <= new.indent):
            raise refusals.other_indentation(new, old)
        while at > first:
            check_cancelled()
            self._span.added_before = 0
            top = self._lines[at - 1].outermost()
            if header := self._lines[at].parent:
                self._pair_header(header)
                at = header.index
            elif top.closes:
                self._pair_closer(top)
                at = top.index
            else:
                at = self._add_statements(first, at, top.indent)

    def _pair_header(self, header: Line) -> None:
        """A block that holds the first anchor is the file's with another first line, or else wraps the file's lines."""
        file = self._file
        span = self._span
        new, old = span.anchors[0]
        between = self._lines[header_end(self._lines, header) : new.index]
        if new.indent > old.indent and (old.parent is None or old.parent.indent < header.indent):
            news = list(statements_before(self._lines, header.index + 1, new.index, new.indent))
            self._replace(news, self._statements_above(old.indent))
            return
        twin = file.lines[span.start].ancestor_at(header.indent)
        if twin is None or not self._limit <= twin.index < span.start:
            raise refusals.no_place(header)
        skipped = span.start - header_end(file.lines, twin)
        is_namesake = header.subject is not None and header.subject == twin.subject
        is_alike = is_namesake or file.likeness(header.words, twin.words) >= 0.5
        if not is_alike and (skipped > 0 or between):
            raise refusals.beside_or_instead(header, twin, file.lines[span.start - 1])
        span.start = twin.index
        span.anchors.insert(0, Anchor(header, twin))

    def _pair_closer(self, closer: Line) -> None:
        """It ends a block that began before the hunk. What the file has between that end and the next anchor goes."""
        span = self._span
        twin = self._file.lines[span.start - 1] if span.start > self._limit else None
        if twin is None:
            raise refusals.no_place(closer)
        if not _are_twins(closer, twin):
            blocks = [own for own in self._statements_above(closer.indent) if _are_twins(closer, own[-1])]
            if not blocks:
                raise refusals.no_place(closer)
            if len(blocks) > 1 and not blocks[0][0].defines:
                raise refusals.two_places(closer, blocks[0][-1], blocks[1][-1])
            twin = blocks[0][-1]
        span.start = twin.index
        span.anchors.insert(0, Anchor(closer, twin))

    def _add_statements(self, first: int, at: int, indent: int) -> int:
        news = list(statements_before(self._lines, first, at, indent))
        olds = self._statements_above(indent)
        above = self._file.lines[self._span.start - 1] if self._span.start else None
        if not news or (indent > self._lines[at].indent and not olds and not (above and above.opens)):
            raise refusals.no_place(self._lines[at - 1])
        used = self._replace(news, olds)
        start = news[-1][0].index
        if not start:
            self._span.added_before = news[used - 1][0].index if used else at
        return start

    def _replace(self, news: Sequence[Statement], olds: Sequence[Statement]) -> int:
        gone, used = replaced_count(self._file, news, olds)
        if gone:
            self._span.start = olds[gone - 1][0].index
        return used

    def _statements_above(self, indent: int) -> list[Statement]:
        return _nearest(statements_before(self._file.lines, self._limit, self._span.start, indent))


class _Forwards:
    """From the last anchor to the hunk's last line."""

    def __init__(self, file: SourceFile, span: Span, limit: int) -> None:
        self._file = file
        self._span = span
        self._hunk = span.hunk
        self._lines = span.hunk.lines
        self._limit = limit
        self._twins = dict(span.anchors)
        self._wrapper = self._wrapper_of(*span.anchors[-1]) if span.anchors else None
        self._shift = span.anchors[-1].new.indent - span.anchors[-1].old.indent if self._wrapper else 0

    def walk(self, at: int) -> None:
        while at < len(self._lines):
            check_cancelled()
            line = self._lines[at]
            if self._wrapper and line.indent <= self._wrapper.indent:
                self._leave_wrapper(line)
                at = max(at, self._wrapper.end)
                self._wrapper = None
                self._shift = 0
            elif line.closes:
                at = self._pair_closer(line)
            else:
                at = self._add_statements(line)
        if self._span.stop > self._limit:
            raise refusals.shown_twice(self._file.lines[self._limit])
        self._check_the_seam()

    def enter(self, new: Line, old: Line) -> int:
        """Steps past a pair of lines, with the rest of a signature that has changed. Gives the hunk's next line."""
        self._span.added_after = 0
        if new.text == old.text or new.closes:
            self._span.stop = old.index + 1
            return new.index + 1
        if not new.opens and not self._hunk.leaves_open(new):
            self._span.stop = old.end
            return new.index + 1
        self._span.stop = header_end(self._file.lines, old)
        return header_end(self._lines, new)

    def _wrapper_of(self, new: Line, old: Line) -> Line | None:
        """The new block that has pushed a line to the right."""
        if new.indent <= old.indent:
            return None
        added = [line for line in new.ancestors() if line not in self._twins]
        return next((line for line in added if line.indent <= old.indent), added[0] if added else None)

    def _leave_wrapper(self, line: Line) -> None:
        assert self._wrapper
        self._refuse_to_skip(line, self._past_deeper(self._wrapper.indent))

    def _check_the_seam(self) -> None:
        """The file's next line must still belong where it did, if the hunk's last ones have moved sideways."""
        span = self._span
        if not span.anchors or span.stop >= len(self._file.lines) or span.wrap:
            return
        new, old = span.anchors[-1]
        following = self._file.lines[span.stop]
        if self._wrapper and self._hunk.leaves_open(self._wrapper) and following.indent >= self._wrapper.indent:
            span.wrap = self._wrap(self._wrapper, self._shift, is_whole=False)
        elif new.indent != old.indent and following.indent > min(new.indent, old.indent):
            raise refusals.other_indentation(new, old)

    def _pair_closer(self, closer: Line) -> int:
        """The hunk shows the end of a block, so that what the file has left of that block goes."""
        span = self._span
        span.added_after = 0
        opener = self._twins.get(closer.parent) if closer.parent and closer.parent.indent == closer.indent else None
        indent = opener.indent if opener else closer.indent - self._shift
        stop = self._past_deeper(indent)
        twin = self._file.lines[stop] if stop < self._limit else None
        if twin and not (twin.closes and twin.indent == indent):
            twin = None
        if closer.opens and not (twin and twin.opens):  # one more clause, such as an `else`
            self._refuse_to_skip(closer, stop)
            return self._past_deeper_news(closer)
        block = opener or (span.anchors[-1].old.ancestor_at(indent) if span.anchors else None)
        had_no_braces = block is not None and block.opens and not self._file.lines[block.end - 1].closes
        if twin is None and had_no_braces and stop == span.stop:
            return closer.index + 1
        if twin is None:
            raise refusals.no_place(closer)
        if twin.opens and closer.text != twin.text:
            raise refusals.beside_or_instead(closer, twin)
        span.stop = stop + 1
        span.anchors.append(Anchor(closer, twin))
        return closer.index + 1

    def _add_statements(self, first: Line) -> int:
        span = self._span
        level = first.indent - self._shift
        news = list(statements_from(self._lines, first.index, len(self._lines)))
        at = news[-1][-1].index + 1
        following = self._lines[at] if at < len(self._lines) else None
        if following and following.closes and not (self._wrapper and following.parent is self._wrapper):
            return at
        if not all(own[0].is_comment for own in news):
            self._refuse_to_skip(first, self._past_deeper(level))
        is_level = span.stop < self._limit and self._file.lines[span.stop].indent == level
        olds = _nearest(statements_from(self._file.lines, span.stop, self._limit)) if is_level else []
        if self._hunk.leaves_open(news[-1][0]):
            return self._open_block(news, olds)
        gone, used = self._replaced(news, olds)
        if gone:
            span.stop = olds[gone - 1][-1].index + 1
        span.added_after = len(self._lines) - (news[used - 1][-1].index + 1 if used else first.index)
        return at

    def _open_block(self, news: Sequence[Statement], olds: Sequence[Statement]) -> int:
        """The hunk's last block holds a marker: it is one of the file's, or it wraps the file's lines."""
        span = self._span
        header = news[-1][0]
        gone, _ = replaced_count(self._file, news[:-1], olds)
        twin = next((own[0] for own in olds[gone:] if not own[0].is_preamble), None)
        if twin is None:
            raise refusals.no_place(header)
        is_kin = twin.opens and twin.keyword == header.keyword
        is_alike = is_kin and self._file.likeness(header.words, twin.words) >= 0.4
        if is_alike or (twin.opens and kinship(self._file, [header], [twin]) is Kinship.REVISION):
            span.anchors.append(Anchor(header, twin))
            self._twins[header] = twin
            return self.enter(header, twin)
        columns = self._hunk.after[0].indent - twin.indent
        is_guard = len(news[-1]) > 1 and header.keyword not in ("try", "with") and not self._lines[-1].closes
        if is_kin or header.defines or columns <= 0 or is_guard:
            raise refusals.beside_or_instead(header, twin)
        if gone:
            span.stop = olds[gone - 1][-1].index + 1
        is_whole = twin.parent is not None and header_end(self._file.lines, twin.parent) >= span.stop - 1
        span.wrap = self._wrap(header, columns, is_whole)
        span.added_after = 0
        return len(self._lines)

    def _wrap(self, header: Line, columns: int, is_whole: bool) -> Wrap:
        lines = self._file.lines
        stop = self._span.stop
        while stop < len(lines) and (lines[stop].indent >= header.indent or lines[stop].in_string):
            stop = lines[stop].end
        return Wrap(header, columns, stop, is_whole)

    def _replaced(self, news: Sequence[Statement], olds: Sequence[Statement]) -> tuple[int, int]:
        """As `replaced_count`, but the new statements may also be all that is to remain of their block."""
        file = self._file
        block = olds[0][0].parent if olds else None
        if block is None or any(own[0].defines for own in olds):
            return replaced_count(file, news, olds)
        last = news[-1][0]
        rest = file.lines[
            olds[0][0].index : min(self._past_deeper(olds[0][0].indent - 1), olds[0][0].index + _COMPARED)
        ]
        after = self._hunk.after
        is_over = news[-1][-1].index + 1 < len(self._lines) or not after or after[0].indent < last.indent
        seems_whole = is_over and last.parent is not None and _ends_a_function(self._hunk, last.parent)
        if is_over and (last.exits or (seems_whole and self._echo(rest, news) >= 0.5)):
            self._span.stop = self._past_deeper(olds[0][0].indent - 1)
            return 0, len(news)
        gone, used = replaced_count(file, news, olds)
        left = [line for line in rest if not gone or line.index > olds[gone - 1][-1].index]
        if left and (seems_whole or last.exits or self._echo(left, news[used:]) >= 0.7):
            raise refusals.beside_or_instead(last, left[0], left[-1])
        return gone, used

    def _echo(self, olds: Sequence[Line], news: Sequence[Statement]) -> float:
        """How much of the file's lines the new statements say again."""
        return self._file.share(words_of(olds), words_of([line for own in news for line in own[:_COMPARED]]))

    def _past_deeper(self, indent: int) -> int:
        lines = self._file.lines
        at = self._span.stop
        while at < self._limit and (lines[at].indent > indent or lines[at].in_string):
            at = lines[at].end
        return min(at, self._limit)

    def _past_deeper_news(self, line: Line) -> int:
        inner = itertools.takewhile(lambda own: own.indent > line.indent, self._lines[line.index + 1 :])
        return line.index + 1 + sum(1 for _ in inner)

    def _refuse_to_skip(self, new: Line, stop: int) -> None:
        """A new line further out ends the hunk's block. The file's must end there too."""
        if stop > self._span.stop:
            raise refusals.beside_or_instead(new, self._file.lines[self._span.stop], self._file.lines[stop - 1])


def _ends_a_function(hunk: Hunk, header: Line) -> bool:
    """Python has no line that ends a function. A blank line, a dedent or the update's end suggests that it is over."""
    if not _FUNCTION.match(header.text):
        return False
    return header.end < len(hunk.lines) or not hunk.after or hunk.after[0].indent > 0 or not hunk.rows[-1].strip()


def _are_twins(closer: Line, old: Line) -> bool:
    return old.closes and old.indent == closer.indent and (old.text == closer.text or not closer.is_bare)


def _past_clauses(lines: Sequence[Line], closer: Line) -> int:
    """The index past a closing line, and past any `catch` or `finally` that it begins."""
    at = closer.index
    while at < len(lines) and lines[at].closes and lines[at].indent == closer.indent:
        at += 1
        while at < len(lines) and lines[at].indent > closer.indent:
            at += 1
    return at


def _nearest(statements: Iterator[Statement]) -> list[Statement]:
    return list(itertools.islice(statements, _REACH))
