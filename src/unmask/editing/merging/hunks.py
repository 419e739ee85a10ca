"""Cuts an update at its markers, and gives the pieces the file's own indentation."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from unmask.editing.merging.outline import Line, Original, margin, outline, rows_of, width

_OPENING = r"(?:\{? ?/\*+|//+|<!--|\(\*|\{-|\{#|<%#|<#|\#+|--(?:\[\[)?|;+|%+|['\"!] |::|rem\b)"
_CLOSING = r"(?:\*+/ ?\}?|-->|\*\)|-\}|#\}|%>|#>|\]\])"
_DOTS = r"(?:\.{3,}|…)"
_SAYS_UNCHANGED = r"\b(?:existing|unchanged|rest of|remain\w*|previous|other|same)\b"
_MARKER = re.compile(
    rf"{_OPENING} ?[(\[]?{_DOTS}[)\]]? ?{_CLOSING}?"  # dots alone
    rf"|{_OPENING} ?{_DOTS}.*{_DOTS} ?{_CLOSING}?"  # any words between dots
    rf"|{_OPENING} ?[(\[]?{_DOTS}.*{_SAYS_UNCHANGED}.*"  # dots, then words that say so
    rf"|\[?{_DOTS}(?: [a-z ]*{_SAYS_UNCHANGED}[a-z ]*|existing code){_DOTS}?\]?"  # the same, outside a comment
    rf"|{_OPENING} ?[(\[]?(?:keep |the )?{_SAYS_UNCHANGED}.*{_DOTS}[)\]]? ?{_CLOSING}?"  # such words, then dots
    rf"|{_OPENING} ?[(\[]?(?:the )?(?:rest of (?:the )?\w+|existing code)"
    rf"(?: (?:is|stays|remains?))?(?: (?:unchanged|the same|here))?[.)\]]? ?{_CLOSING}?",
    re.IGNORECASE,
)
_INLINE_MARKER = re.compile(rf"(.*[{{(\[:>,]) ?({_OPENING} ?{_DOTS} ?existing \w+ ?{_DOTS}(?: ?{_CLOSING}|$))(.*)")
_LONGEST_MARKER = 200


@dataclass(eq=False)
class Hunk:
    """What stands between two markers."""

    rows: list[str]  # without their endings
    marker_before: int | None  # its indentation; None at the update's edge
    marker_after: int | None

    @cached_property
    def lines(self) -> list[Line]:
        return outline(self.rows)

    def leaves_open(self, line: Line) -> bool:
        """Whether the marker after the hunk stands for the rest of the block that this line opens."""
        if line.end < len(self.lines) or self.marker_after is None:
            return False
        last = self.lines[-1]
        if last.opens or self.marker_after > line.indent:
            return not (last.closes and last.parent is line and not last.opens)
        return line.text.endswith("{") and not (last.closes and last.parent is line)


def hunks_of(update: str, original: Original) -> list[Hunk]:
    rows = _with_tabs_as_in(
        original, [part for row in rows_of(update) for part in _parts(row.rstrip("\r\n"), original)]
    )
    hunks = [Hunk([], None, None)]
    for row in rows:
        if _is_marker(row, hunks[-1].rows, original):
            hunks[-1].marker_after = width(row)
            hunks.append(Hunk([], width(row), None))
        else:
            hunks[-1].rows.append(row)
    hunks = [_indented_as_in(original, hunk) for hunk in hunks]
    if len(hunks) == 1 and not is_whole_file(hunks[0], original):
        hunks = list(_definitions(hunks[0]))
    return [hunk for hunk in hunks if hunk.lines]


def is_whole_file(hunk: Hunk, original: Original) -> bool:
    shown = {line.text for line in hunk.lines}
    unmarked = hunk.marker_before is None and hunk.marker_after is None
    return unmarked and 2 * sum(line.text in shown for line in original.lines) >= len(original.lines)


def _parts(row: str, original: Original) -> list[str]:
    """Puts the marker in `f() { /* ... existing code ... */ }` on a row of its own."""
    found = _INLINE_MARKER.fullmatch(row) if "existing" in row and len(row) < _LONGEST_MARKER else None
    if not found or _MARKER.fullmatch(row.strip()) or original.with_text(outline([row])[0]):
        return [row]
    return [found[1], f"{margin(row)}\t{found[2]}", *([margin(row) + found[3].strip()] if found[3].strip() else [])]


def _is_marker(row: str, above: list[str], original: Original) -> bool:
    text = " ".join(row.split())
    if text in ("...", "…"):  # in Python, also the body of a new stub
        header = outline(above[-1:])
        return not (header and header[0].defines and not original.with_name(header[0]))
    if len(text) >= _LONGEST_MARKER or not _MARKER.fullmatch(text):
        return False
    return "existing code" in text.lower() or not original.with_text(outline([row])[0])


def _with_tabs_as_in(original: Original, rows: list[str]) -> list[str]:
    """Converts an update that has spaces wherever the file has tabs, or the reverse."""
    pairs = [
        (new, old)
        for line in outline(rows)
        if len(places := original.with_text(line)) == 1
        and (new := margin(rows[line.row]))
        and (old := margin(original.rows[original.lines[places[0]].row]))
    ]
    if not pairs or any(new[0] == old[0] for new, old in pairs):
        return rows
    new, old = pairs[0]
    theirs, ours = (
        ("\t", " " * (len(old) // len(new) or 1)) if new[0] == "\t" else (" " * (len(new) // len(old) or 1), "\t")
    )
    return [margin(row).replace(theirs, ours) + row.lstrip(" \t") for row in rows]


def _indented_as_in(original: Original, hunk: Hunk) -> Hunk:
    """Puts back the indentation of a hunk that was written flush left."""
    missing = set()
    for line in hunk.lines:
        if len(places := original.with_text(line) or original.with_name(line)) == 1 and not line.closes:
            missing.add(margin(original.rows[original.lines[places[0]].row]).removesuffix(margin(hunk.rows[line.row])))
    if len(missing) != 1 or not (lead := missing.pop()) or all(line.indent for line in hunk.lines):
        return hunk
    first = hunk.lines[0]
    if not any(original.with_text(line) or original.with_name(line) for line in hunk.lines if not line.indent):
        return hunk
    if original.with_text_and_indent(first) or (first.defines and not original.with_name(first)):
        return hunk
    after = None if hunk.marker_after is None else hunk.marker_after + width(lead)
    return Hunk([lead + row if row.strip() else row for row in hunk.rows], hunk.marker_before, after)


def _definitions(hunk: Hunk) -> Iterator[Hunk]:
    """An excerpt without markers may skip between its paragraphs, and means no deletion by that."""
    outermost = min((line.indent for line in hunk.lines), default=0)
    cuts = [
        before.row + 1
        for before, line in itertools.pairwise(hunk.lines)
        if line.indent == outermost and not line.closes and line.row > before.row + 1
    ]
    for start, stop in itertools.pairwise([0, *cuts, len(hunk.rows)]):
        yield Hunk(
            hunk.rows[start:stop], outermost + 1 if start else None, outermost if stop < len(hunk.rows) else None
        )
