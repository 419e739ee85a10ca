"""Gives an update the file's own indentation."""

import math
from collections import Counter

from unmask.editing.merging.lines import margin, outline, shifted
from unmask.editing.merging.source import SourceFile

_SAMPLE = 16  # places of a line


def in_the_files_indentation(rows: list[str], file: SourceFile) -> list[str]:
    """Converts an update that has spaces wherever the file has tabs, or the reverse, or steps of another width."""
    pairs = {
        (margin(row), margin(file.rows[file.lines[places[0]].row]))
        for row in rows
        if len(places := file.with_text(row.strip())) == 1
    }
    indented = sorted((new, old) for new, old in pairs if new and old)
    if not indented or any(new == old for new, old in indented):
        return rows
    theirs, ours = (side[0][: math.gcd(*map(len, side))] for side in zip(*indented, strict=True))
    if theirs[0] != ours[0]:
        unit = min(len(theirs), len(ours))
        theirs = theirs[: len(theirs) // unit]
        ours = ours[: len(ours) // unit]
    fits = [new.replace(theirs, ours) == old for new, old in pairs if new or old]
    # Lines that have moved into a block have other widths too, but never tabs in place of spaces.
    is_sure = any(fits) if theirs[0] != ours[0] else all(fits) and len(fits) > 1
    return [margin(row).replace(theirs, ours) + row.lstrip(" \t") for row in rows] if is_sure else rows


def with_lost_margin(rows: list[str], file: SourceFile) -> list[str]:
    """Puts back the indentation of a hunk that was written flush left."""
    lines = outline(rows) if any(row[:1].strip() for row in rows) else []
    shifts = Counter[int]()
    for line in lines:
        places = file.with_text(line.text) or file.with_name(line)
        indents = {file.lines[place].indent for place in places[:_SAMPLE]}
        if len(indents) == 1 and not line.closes:
            shifts[indents.pop() - line.indent] += 1
    if not shifts or shifts[0]:
        return rows
    shift = shifts.most_common(1)[0][0]
    first = next((line for line in lines if not line.is_preamble), lines[0])
    if shift < 0 or not (file.with_text(first.text) or file.with_name(first)):
        return rows
    return [shifted(row, shift, file.uses_tabs) for row in rows]
