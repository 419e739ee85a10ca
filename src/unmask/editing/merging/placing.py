"""Finds each hunk's place in the file: by its own lines if it can, and otherwise by the hunks around it."""

import itertools
from collections.abc import Sequence

from unmask.cancellation import check_cancelled
from unmask.editing.merging import refusals
from unmask.editing.merging.anchors import Anchor, Match, fresh_lines, match
from unmask.editing.merging.hunks import Hunk
from unmask.editing.merging.lines import Line, header_end
from unmask.editing.merging.revisions import revised_line
from unmask.editing.merging.source import SourceFile
from unmask.editing.merging.spans import Span, span_at, span_of

_OUTWEIGHS_A_BLOCK = 2.5  # the score by which a match elsewhere must beat one in the block that the update shows
_AS_GOOD = 0.5
_TRIED = 64  # lines


def place(file: SourceFile, hunks: Sequence[Hunk]) -> list[Span]:
    """In the file's order."""
    matches = _matches(file, hunks)
    hunks = _in_file_order(file, hunks, matches)
    limits = _limits(file, hunks, matches)
    spans: list[Span] = []
    blocks: list[Line] = []  # the file's, that the update has opened and not yet left
    for hunk in hunks:
        check_cancelled()
        previous = spans[-1] if spans else None
        room = range(previous.stop if previous else 0, limits[hunk])
        found = matches[hunk]
        if found.refusal and (narrowed := match(file, hunk, room)).score > found.score - _AS_GOOD:
            found = narrowed
        if found.refusal:
            raise found.refusal
        if found.anchors and not (room.start <= found.anchors[0].old.index <= found.anchors[-1].old.index < room.stop):
            raise refusals.shown_twice(found.anchors[0].old)
        span = _span(file, hunk, found.anchors, room, previous, blocks)
        if previous and previous.wrap:
            previous.wrap.end_at(file, previous, span)
        spans.append(span)
        blocks = _open_blocks(hunk, span.anchors, blocks, span.stop)
    if spans and spans[-1].wrap:
        spans[-1].wrap.end_at(file, spans[-1], None)
    return spans


def _matches(file: SourceFile, hunks: Sequence[Hunk]) -> dict[Hunk, Match]:
    matches = {}
    blocks: list[Line] = []
    reached = 0
    for hunk in hunks:
        found = match(file, hunk, range(len(file.lines)))
        if block := _block_around(hunk, blocks):
            inside = match(file, hunk, range(reached, block.end + len(hunk.lines)))
            if not inside.anchors or inside.anchors[0].old.index >= block.end:
                inside = Match()
            found = found if found.score >= inside.score + _OUTWEIGHS_A_BLOCK else inside
        if not found.anchors:
            anchor = (block and revised_line(file, hunk, range(reached, block.end))) or revised_line(file, hunk, None)
            found = Match([anchor] if anchor else ())
        matches[hunk] = found
        if found.anchors and not found.refusal:
            reached = found.anchors[-1].old.index + 1
            blocks = _open_blocks(hunk, found.anchors, blocks, reached)
    return matches


def _open_blocks(hunk: Hunk, anchors: Sequence[Anchor], blocks: Sequence[Line], reached: int) -> list[Line]:
    own = [old for new, old in anchors if not new.closes and hunk.leaves_open(new)]
    return [block for block in [*blocks, *own] if block.end >= reached]


def _block_around(hunk: Hunk, blocks: Sequence[Line]) -> Line | None:
    """The innermost one that the update's indentation puts the hunk in."""
    first = hunk.lines[0]
    indent = min([first.indent + first.closes, *(marker.indent for marker in hunk.before)])
    return next((block for block in reversed(blocks) if block.indent < indent), None)


def _in_file_order(file: SourceFile, hunks: Sequence[Hunk], matches: dict[Hunk, Match]) -> Sequence[Hunk]:
    """Changes may come in any order, as long as each finds its place alone."""
    settled = [hunk for hunk in hunks if matches[hunk].anchors and not matches[hunk].refusal]
    for first, second in itertools.pairwise(settled):
        new, old = matches[second].anchors[0]
        if old.index > matches[first].anchors[0].old.index:
            continue
        is_context = any(_is_context(file, hunk, matches[hunk]) for hunk in (first, second))
        says_removed = any(marker.removal for hunk in hunks for marker in [*hunk.before, *hunk.after])
        if len(settled) < len(hunks) or says_removed or is_context:
            raise refusals.moved(new, old)
        return sorted(hunks, key=lambda hunk: matches[hunk].anchors[0].old.index)
    return hunks


def _is_context(file: SourceFile, hunk: Hunk, found: Match) -> bool:
    start = found.anchors[0].old.index - found.anchors[0].new.index
    return [line.text for line in file.lines[start : start + len(hunk.lines)]] == [line.text for line in hunk.lines]


def _limits(file: SourceFile, hunks: Sequence[Hunk], matches: dict[Hunk, Match]) -> dict[Hunk, int]:
    """Where the next hunk that has a sure place begins."""
    limits = {}
    limit = len(file.lines)
    for hunk in reversed(hunks):
        limits[hunk] = limit
        if matches[hunk].anchors and not matches[hunk].refusal:
            limit = matches[hunk].anchors[0].old.index
    return limits


def _span(
    file: SourceFile, hunk: Hunk, anchors: Sequence[Anchor], room: range, previous: Span | None, blocks: Sequence[Line]
) -> Span:
    wrap = previous.wrap if previous else None
    first = hunk.lines[0]
    if wrap and first.closes and first.indent == wrap.header.indent:
        return span_of(file, hunk, anchors, room, wrap.header) if anchors else wrap.closing_span(file, hunk, room)
    if anchors := anchors or _by_closers(file, hunk, room, blocks):
        return span_of(file, hunk, anchors, room)
    if all(line.is_bare and file.with_text(line.text) for line in hunk.lines) and previous:
        return Span(Hunk([]), [], room.start, room.start)
    index = _by_markers(file, hunk, room, blocks)
    if index is None or not room.start <= index <= room.stop:
        raise refusals.no_place(first)
    return span_at(file, hunk, index, room)


def _by_closers(file: SourceFile, hunk: Hunk, room: range, blocks: Sequence[Line]) -> list[Anchor]:
    """A line that ends a block from before the hunk, if it is known which."""
    fresh = fresh_lines(file, hunk)
    closers = [line for line in hunk.lines if line.closes and line.parent is None and line not in fresh]
    for new in closers[:_TRIED]:
        shown = [file.lines[block.end - 1] for block in blocks if block.indent == new.indent]
        places = file.with_text(new.text)
        anywhere = [file.lines[place] for place in places] if len(places) <= _TRIED else []
        for olds in (shown, anywhere):
            fitting = [old for old in olds if old.closes and old.indent == new.indent and old.index in room]
            if len(fitting) == 1:
                return [Anchor(new, fitting[0])]
    return []


def _by_markers(file: SourceFile, hunk: Hunk, room: range, blocks: Sequence[Line]) -> int | None:
    """The line that new code comes before, if the markers leave only one place for it."""
    first = hunk.lines[0]
    if not file.lines:
        return 0
    if first.closes or not (hunk.before or hunk.after):
        return None
    if not hunk.before:
        return _start_of_code(file, first) if not first.indent else None
    sibling = next((block for block in blocks if block.indent == first.indent), None)
    if sibling and all(marker.indent > first.indent for marker in hunk.before):
        return sibling.end
    if hunk.after and hunk.after[0].indent >= first.indent:
        return room.start if not room else None
    block = next((block for block in reversed(blocks) if block.indent < first.indent), None)
    if block is None:
        last = file.lines[-1].ancestor_at(first.indent)
        is_last = not hunk.after and last is not None and last.end == len(file.lines)
        return len(file.lines) if is_last and (not first.indent or (last and last.defines and first.defines)) else None
    if file.lines[min(header_end(file.lines, block), block.end - 1)].indent != first.indent:
        return None
    return block.end - (file.lines[block.end - 1].closes and file.lines[block.end - 1].parent is block)


def _start_of_code(file: SourceFile, new: Line) -> int | None:
    """A new import at the top of an update goes below the file's licence, docstring or package line."""
    top = file.lines[0]
    if new.is_comment or not (top.is_comment or top.text.startswith(("#!", '"', "'", "package ", "<"))):
        return 0
    heading = (line for line in file.lines[:_TRIED] if not line.in_string and not line.indent)
    return next((line.index for line in heading if line.keyword == new.keyword and not line.is_comment), None)
