"""Where a hunk passes over whole definitions with no marker: does it delete them, or just not bother with them?"""

import enum
import itertools
from collections.abc import Sequence

from unmask.cancellation import check_cancelled
from unmask.editing.merging import refusals
from unmask.editing.merging.anchors import Anchor
from unmask.editing.merging.hunks import Hunk, Marker, Piece
from unmask.editing.merging.lines import Line, preamble_start
from unmask.editing.merging.source import SourceFile
from unmask.editing.merging.spans import Span


class _Side(enum.Enum):
    """What the hunk shows next to the definitions that it leaves out."""

    CONTEXT = enum.auto()  # unchanged lines, which have no reason to be there but to show a deletion
    EDITED = enum.auto()
    FRAME = enum.auto()  # the first or last line of their class


def cut_at_skips(file: SourceFile, pieces: Sequence[Piece], spans: Sequence[Span]) -> list[Piece] | None:
    """With a marker for each run of definitions that stays. None if there is no such run."""
    names = {line.subject for span in spans for line in span.hunk.lines if line.defines}
    cuts = {}
    for at, span in enumerate(spans):
        neighbours = [other for other in spans[max(0, at - 1) : at + 2] if other is not span and other.hunk.lines]
        if markers := _Skips(file, span, neighbours, names).markers():
            cuts[span.hunk] = span.hunk.cut(markers)
    if not cuts:
        return None
    return [own for piece in pieces for own in (cuts.get(piece, [piece]) if isinstance(piece, Hunk) else [piece])]


def shows_everything(file: SourceFile, span: Span) -> bool:
    """Whether the hunk has a definition whole and unchanged between two others, as no abridgement would."""
    lines = span.hunk.lines
    for new, old in span.anchors:
        is_inner = new.index > 0 and new.end < len(lines)
        if new.defines and is_inner and new.end - new.index == old.end - old.index > 1:
            pairs = zip(lines[new.index : new.end], file.lines[old.index : old.end], strict=True)
            if all(one.text == other.text for one, other in pairs):
                return True
    return False


class _Skips:
    def __init__(self, file: SourceFile, span: Span, neighbours: Sequence[Span], names: set[str | None]) -> None:
        self._file = file
        self._span = span
        self._neighbours = neighbours
        self._lines = span.hunk.lines
        self._names = names
        self._twins = dict(span.anchors)
        self._shows_everything = shows_everything(file, span)

    def markers(self) -> dict[int, Marker]:
        markers = {}
        for above, below in itertools.pairwise(self._span.anchors):
            check_cancelled()
            if skipped := self._skipped(above, below):
                at = self._seam(above, below, skipped[0])
                if self._stays(above, below, skipped, at):
                    markers[at] = Marker(skipped[0].indent, is_implied=True)
            else:
                self._check_statements(above, below)
        return markers

    def _check_statements(self, above: Anchor, below: Anchor) -> None:
        """Constants or fields that are missing just above an edited definition may be left out, and not deleted."""
        olds = self._file.lines[above.old.index + 1 : below.old.index]
        missing = [line for line in olds if line.indent == below.old.indent and not (line.is_preamble or line.closes)]
        if len(missing) < below.new.index - above.new.index or self._shows_everything:
            return
        head = self._head_at(below.new.index)
        if head.defines and head.opens and self._side(below.new.index, head.end) is _Side.EDITED:
            raise refusals.kept_or_deleted(missing[0], missing[-1])

    def _skipped(self, above: Anchor, below: Anchor) -> list[Line]:
        """The outermost definitions between two anchors. Those inside a function are just its statements."""
        skipped = []
        at = above.old.index + 1
        while at < below.old.index:
            line = self._file.lines[at]
            is_whole = line.end <= below.old.index
            if line.defines and is_whole and line.subject not in self._names and not self._is_rewritten(line, above):
                skipped.append(line)
            at = line.end if is_whole else at + 1
        return skipped

    def _is_rewritten(self, old: Line, above: Anchor) -> bool:
        """Whether it is a key that the hunk gives another value."""
        news = self._lines[above.new.index + 1 : above.new.index + 40]
        return any(new.indent == old.indent and new.subject == old.subject for new in news)

    def _seam(self, above: Anchor, below: Anchor, first: Line) -> int:
        """The hunk's line before which the definitions would have stood."""
        between = self._lines[above.new.index + 1 : below.new.index + 1]
        if closer := next((line for line in between if line.closes and line.indent < first.indent), None):
            return closer.index
        opened = [line for line in below.new.ancestors() if line.index > above.new.index]
        return max(above.new.index + 1, preamble_start(self._lines, opened[-1]))

    def _stays(self, above: Anchor, below: Anchor, skipped: Sequence[Line], at: int) -> bool:
        first = skipped[0]
        added = [
            line
            for line in self._lines[above.new.index + 1 : below.new.index]
            if line.indent == first.indent and (line.defines or (line.assigns and not first.opens))
        ]
        before = self._side_before(above, first, added[0].index if added else at)
        after = self._side_after(at)
        refusal = refusals.kept_or_deleted(first, self._file.lines[skipped[-1].end - 1])
        if {before, after} == {_Side.FRAME, _Side.CONTEXT} and first.parent and not added:
            # `class A:` and a method's first line may just be the way to a change further in.
            beside = (below if after is _Side.CONTEXT else above).old.ancestor_at(first.indent)
            if beside and beside.is_preamble:
                beside = next(
                    (line for line in self._file.lines[beside.index : first.parent.end] if line.defines), None
                )
            if beside and self._is_changed_by_a_neighbour(beside):
                return True
            adds = any(line.defines and line not in self._twins for line in self._lines)
            if adds or self._is_changed_by_a_neighbour(first.parent):
                raise refusal
        if _Side.CONTEXT in (before, after):
            is_plain = after is not _Side.EDITED and not added
            if is_plain or self._shows_everything or len(skipped) <= max(1, len(added)):
                return False
            raise refusal
        if len(added) == len(skipped) == 1 and (not first.opens or self._is_alike(added[0], first)):
            return False
        is_known = below.new.closes or all(line.is_preamble for line in self._lines[at : below.new.index])
        are_blocks = all(line.opens for line in skipped)
        if added or self._shows_everything or not (is_known and are_blocks) or before is after is _Side.FRAME:
            raise refusal
        return True

    def _is_changed_by_a_neighbour(self, block: Line) -> bool:
        near = (other for other in self._neighbours if other.stop > block.index and other.start <= block.end)
        return any(other.start < block.end or other.hunk.lines[0].indent > block.indent for other in near)

    def _is_alike(self, new: Line, old: Line) -> bool:
        new_words, old_words = (
            frozenset().union(*(line.words for line in lines[head.index : head.end]))
            for lines, head in ((self._lines, new), (self._file.lines, old))
        )
        return self._file.likeness(new_words, old_words) >= 0.7

    def _side_before(self, above: Anchor, first: Line, at: int) -> _Side:
        last = self._lines[preamble_start(self._lines, self._lines[at]) - 1]
        if first.parent and self._twins.get(last) is first.parent:
            return _Side.FRAME
        cut_short = self._file.lines[above.old.index + 1]
        if cut_short.indent > first.indent and not cut_short.closes:
            return _Side.EDITED
        start = next((line for line in last.ancestors() if line.indent <= first.indent and not line.closes), None)
        index = start.index if start else 0
        while start and not start.defines and index and self._lines[index - 1].row + 1 == self._lines[index].row:
            index -= 1  # a paragraph, such as the imports, counts as one
        return self._side(index, last.index + 1)

    def _side_after(self, at: int) -> _Side:
        if self._lines[at].closes:
            return _Side.FRAME
        return self._side(at, self._head_at(at).end)

    def _head_at(self, at: int) -> Line:
        """The line that comments and decorators lead up to."""
        following = (self._lines[index] for index in range(at, len(self._lines)))
        return next((line for line in following if not line.is_preamble), self._lines[at])

    def _side(self, start: int, stop: int) -> _Side:
        lines = [line for line in self._lines[start:stop] if line in self._twins or not line.is_bare]
        if any(line not in self._twins or self._twins[line].text != line.text for line in lines):
            return _Side.EDITED
        offsets = {self._twins[line].index - line.index for line in lines}
        return _Side.EDITED if len(offsets) > 1 else _Side.CONTEXT
