"""Finds the lines that a comment such as `# (cron service removed)` speaks of."""

from collections.abc import Sequence

from unmask.cancellation import check_cancelled
from unmask.editing.merging import comments, refusals
from unmask.editing.merging.hunks import Marker
from unmask.editing.merging.lines import WORD, Line, preamble_start
from unmask.editing.merging.source import SourceFile
from unmask.editing.merging.spans import Span


def removed_lines(file: SourceFile, spans: Sequence[Span], groups: Sequence[Sequence[Marker]]) -> list[range]:
    """`groups` has the markers before each span, and then those after the last."""
    removed: set[range] = set()
    for above, markers, below in zip([None, *spans], groups, [*spans, None], strict=True):
        room = range(above.stop if above else 0, below.start if below else len(file.lines))
        for marker in dict.fromkeys(markers):
            if marker.removal is not None:
                others = [other for other in markers if other.removal is None]
                removed.update(_meant(file, marker, others, room, is_enclosed=bool(above and below)))
    return sorted(removed, key=lambda lines: lines.start)


def _meant(file: SourceFile, marker: Marker, others: Sequence[Marker], room: range, is_enclosed: bool) -> list[range]:
    assert marker.removal is not None
    words = comments.removed_words(marker.removal)
    level = [line for line in file.lines[room.start : room.stop] if line.indent == marker.indent and not line.closes]
    statements = [line for line in level if not line.is_preamble and line.end <= room.stop]
    named = [line for line in statements if _is_named(line, words)]
    has_definitions = any(line.defines and line not in named for line in statements)
    is_all_there_is = is_enclosed and all(other.indent > marker.indent for other in others)
    if is_all_there_is and not has_definitions and statements:
        start = level[0].index if others else room.start
        return [range(start, max(statements[-1].end, level[-1].end))]
    if named and len({line.subject for line in named}) == len(named):
        return [range(max(room.start, preamble_start(file.lines, line)), line.end) for line in named]
    if is_all_there_is and len(statements) == 1:
        return [range(level[0].index, statements[0].end)]
    raise refusals.vague_removal(marker.removal)


def _is_named(line: Line, words: frozenset[str]) -> bool:
    """By its own name, without that of its receiver: `Delete` for `func (s *Store) Delete`."""
    check_cancelled()
    name = WORD.findall((line.subject or "").lower()) if line.defines or line.assigns else []
    return bool(name) and words.issuperset(name[1:] or name)
