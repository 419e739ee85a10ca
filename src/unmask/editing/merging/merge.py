"""The steps of a merge, in order."""

from collections.abc import Sequence
from dataclasses import dataclass

from unmask.editing.merging import checks
from unmask.editing.merging.asides import Doubt, cut_at_asides
from unmask.editing.merging.hunks import hunks_in, markers_around, pieces_of
from unmask.editing.merging.lines import ending, rows_of
from unmask.editing.merging.placing import place
from unmask.editing.merging.removals import removed_lines
from unmask.editing.merging.skips import cut_at_skips
from unmask.editing.merging.source import SourceFile
from unmask.editing.merging.splice import splice

_BOM = "\ufeff"


@dataclass(frozen=True)
class Merge:
    text: str
    doubts: Sequence[Doubt]  # the text is right if each of these was read rightly


def merge(original: str, update: str) -> Merge:
    """Raises UnclearUpdateError rather than guess."""
    rows = rows_of(original.removeprefix(_BOM))
    newline = ending(rows[0]) if rows and ending(rows[0]) else "\r\n" if "\r\n" in update else "\n"
    is_unended = not ending(rows[-1] if rows else update)
    if rows and is_unended:
        rows[-1] += newline
    file = SourceFile(rows)

    pieces, doubts = cut_at_asides(file, pieces_of(update.removeprefix(_BOM), file))
    spans = place(file, hunks_in(pieces))
    if with_skips := cut_at_skips(file, pieces, spans):
        pieces = with_skips
        spans = place(file, hunks_in(pieces))
    removed = removed_lines(file, spans, markers_around(pieces))
    checks.check_spans(file, spans, removed)
    merged = splice(file, spans, removed, newline)
    checks.check_result(file, merged)

    text = "".join(merged)
    if is_unended and merged:
        text = text.removesuffix(ending(merged[-1]))
    return Merge(_BOM * original.startswith(_BOM) + text, doubts)
