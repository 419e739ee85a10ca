"""Refuses merges that each step found fine, but that cannot be what the writer meant."""

import bisect
import itertools
import re
from collections.abc import Sequence

from unmask.cancellation import check_cancelled
from unmask.editing.merging import comments, refusals
from unmask.editing.merging.anchors import Anchor, fresh_lines
from unmask.editing.merging.hunks import Marker
from unmask.editing.merging.lines import Line, words_of
from unmask.editing.merging.skips import shows_everything
from unmask.editing.merging.source import SourceFile
from unmask.editing.merging.spans import Span
from unmask.editing.merging.syntax import first_error

_BINDING = re.compile(r"(?:from \S+ )?import (?:\{ )?(\w+)(?:$|,| from | \})|(?:const |let |var )?(\w+) = ")
_COMPARED = 60  # lines
_ALL_OVER = 3  # places


def check_spans(file: SourceFile, spans: Sequence[Span], removed: Sequence[range]) -> None:
    spans = [span for span in spans if span.hunk.lines]
    replaced = sorted(
        [*removed, *(range(span.start, span.stop) for span in spans)], key=lambda own: (own.start, own.stop)
    )
    for span in spans:
        _check_new_lines(file, span, replaced)
        _check_comments(file, span)
        _check_context(file, span)
        _check_renaming(file, span)
    if spans:
        _check_the_edges(file, spans, removed)
        _check_names(file, spans, replaced)


def check_result(file: SourceFile, merged: Sequence[str]) -> None:
    """A file that parsed before parses after. Where there is no grammar, braces that paired up still do."""
    if merged == file.rows:
        return
    if file.language:
        row = first_error(file.rows, merged, file.language)
        if row is not None:
            raise refusals.broken(f"valid {file.language}", row, merged)
        return
    opened, closed = (sum(row.count(brace) for row in file.rows) for brace in "{}")
    surplus = sum(row.count("{") - row.count("}") for row in merged)
    if opened == closed > 0 and surplus:
        changed = (at for at, (old, new) in enumerate(zip(file.rows, merged, strict=False)) if old != new)
        raise refusals.broken("balanced in its braces", next(changed, len(file.rows)), merged)


def is_unchanged(file: SourceFile, span: Span) -> bool:
    olds = file.lines[span.start : span.stop]
    return [(line.text, line.indent) for line in olds] == [(line.text, line.indent) for line in span.hunk.lines]


def _check_comments(file: SourceFile, span: Span) -> None:
    """Lines that look alike can hide the gap at a comment. One that hints at kept code never stays while code goes."""
    news = span.hunk.lines
    olds = file.lines[span.start : span.stop]
    own = {line: comments.wording(line.text) or "" for line in news if not file.with_text(line.text)}
    hints = (line for line, words in own.items() if comments.hints_kept(words) and not comments.may_explain(words))
    comment = next(hints, None)
    texts = {line.text for line in news}
    gone = [line for line in olds if line.text not in texts and not line.is_comment]
    if comment and gone and sum(not line.is_comment for line in news) < sum(not line.is_comment for line in olds):
        raise refusals.vague_comment(comment.text, gone[0], gone[-1])


def _check_new_lines(file: SourceFile, span: Span, replaced: Sequence[range]) -> None:
    """None may be abridged, be a note on what to delete, or repeat what stays close by."""
    twins = dict(span.anchors)
    fresh = fresh_lines(file, span.hunk)
    inner = range(span.anchors[0].new.index, span.anchors[-1].new.index + 1) if span.anchors else range(0)
    neighbours = file.lines[max(0, span.start - 1) : span.start + 1] + file.lines[max(0, span.stop - 1) : span.stop + 1]
    blocks = {line.parent for own in neighbours for line in own.ancestors()}
    for line in span.hunk.lines:
        check_cancelled()
        places = file.with_text(line.text)
        if not places and comments.abridges(line.text):
            raise refusals.abridged_line(line)
        if not places and comments.points_at_code_to_remove(line.text):
            raise refusals.vague_removal(line.text)
        if line in twins or line in fresh or line.is_bare or line.is_preamble or len(places) != 1:
            continue
        old = file.lines[places[0]]
        is_sibling = old.indent == line.indent and (line.parent is None or twins.get(line.parent) is old.parent)
        is_suspect = old.defines or line.index not in inner
        if is_sibling and is_suspect and old.parent in blocks and not _is_among(old, replaced):
            raise refusals.moved(line, old)
        if line.index not in inner and old.index in range(span.start, span.stop) and _is_stock(file, span, line):
            raise refusals.moved(line, old)


def _is_stock(file: SourceFile, span: Span, line: Line) -> bool:
    """Whether the anchor nearest to a line at the hunk's edge could be one of several."""
    edges = [anchor for anchor in span.anchors[:1] + span.anchors[-1:] if not anchor.new.closes]
    nearest = min(edges, key=lambda anchor: abs(anchor.new.index - line.index), default=None)
    return nearest is not None and len(file.with_text(nearest.old.text)) > 1


def _is_among(line: Line, stretches: Sequence[range]) -> bool:
    at = bisect.bisect_right(stretches, line.index, key=lambda own: own.start)
    return at > 0 and line.index in stretches[at - 1]


def _check_context(file: SourceFile, span: Span) -> None:
    """Lines that the file has all over prove nothing: `if err != nil {` after a new call may be new too."""
    for anchors in (span.anchors, span.anchors[::-1]):
        for outer, inner in itertools.pairwise(anchors):
            if len(file.with_text(outer.old.text)) < _ALL_OVER or outer.new.text != outer.old.text:
                break
            above, below = sorted((outer, inner), key=lambda anchor: anchor.new.index)
            if not _agree(file, span, above, below):
                if not (outer.new.is_bare or outer.new.exits):
                    _check_replacement(file, span, above, below)
                break
    first = span.hunk.lines[0]
    may_end_any_block = first.is_bare and list(span.hunk.before) == [Marker(0)]
    if may_end_any_block and is_unchanged(file, span) and not all(line.is_bare for line in span.hunk.lines):
        raise refusals.changes_nothing(first, file.lines[span.start])


def _agree(file: SourceFile, span: Span, above: Anchor, below: Anchor) -> bool:
    news = span.hunk.lines[above.new.index + 1 : below.new.index]
    olds = file.lines[above.old.index + 1 : below.old.index]
    return [line.text for line in news] == [line.text for line in olds]


def _check_replacement(file: SourceFile, span: Span, above: Anchor, below: Anchor) -> None:
    news = [line for line in span.hunk.lines[above.new.index + 1 : below.new.index] if not line.is_bare]
    olds = [line for line in file.lines[above.old.index + 1 : below.old.index] if not line.is_bare]
    if news and olds and file.likeness(words_of(news[:_COMPARED]), words_of(olds[:_COMPARED])) < 0.5:
        raise refusals.beside_or_instead(news[0], olds[0], olds[-1])


def _check_renaming(file: SourceFile, span: Span) -> None:
    """A new definition may be the file's next one renamed, if it has that one's body or breaks off on a line of it."""
    lines = span.hunk.lines
    following = next((line for line in file.lines[span.stop : span.stop + _COMPARED] if not line.is_preamble), None)
    last = next((line for line in reversed(lines) if not line.is_preamble), None)
    new = last and following and last.ancestor_at(following.indent)
    if not (last and following and new and following.defines) or new is last or new in dict(span.anchors):
        return
    body = [line.text for line in file.lines[following.index + 1 : min(following.end, following.index + _COMPARED)]]
    breaks_off = last is lines[-1] and not last.is_bare and last.text in body[:-1]
    if breaks_off or body == [line.text for line in lines[new.index + 1 : new.end]]:
        raise refusals.beside_or_instead(new, following, file.lines[following.end - 1])


def _check_names(file: SourceFile, spans: Sequence[Span], replaced: Sequence[range]) -> None:
    """Writers often leave out imports and constants with no marker. One that the file still uses cannot be meant."""
    news = [line for span in spans for line in span.hunk.lines]
    bound = words_of([line for line in news if not line.outermost().defines or not line.parent])
    for old in (line for span in spans for line in file.lines[span.start : span.stop] if not line.parent):
        check_cancelled()
        found = _BINDING.match(old.text)
        if found and (name := found[1] or found[2]) not in bound:
            uses = (file.lines[place] for place in file.with_word(name))
            if use := next((line for line in uses if not line.is_comment and not _is_among(line, replaced)), None):
                raise refusals.still_used(old, use)


def _check_the_edges(file: SourceFile, spans: Sequence[Span], removed: Sequence[range]) -> None:
    """The file's start and end stay even without a marker, unless the update's whole point may be to drop them."""
    first = spans[0]
    last = spans[-1]
    is_idle = not removed and all(is_unchanged(file, span) for span in spans)
    is_whole = first is last and not first.hunk.before and not last.hunk.after and shows_everything(file, first)
    if first.start and not first.hunk.before and (is_idle or (is_whole and last.stop == len(file.lines))):
        raise refusals.kept_or_deleted(file.lines[0], file.lines[first.start - 1])
    if last.stop == len(file.lines) or last.hunk.after:
        return
    is_elsewhere = len(spans) > 1 and not file.lines[spans[-2].stop - 1].outermost().holds(file.lines[last.stop - 1])
    if is_idle or (is_whole and not first.start) or (is_elsewhere and is_unchanged(file, last)):
        raise refusals.kept_or_deleted(file.lines[last.stop], file.lines[-1])
