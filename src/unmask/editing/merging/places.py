"""Where hunks go when their own lines do not settle it."""

from collections.abc import Sequence

from unmask.editing.merging.fresh import fresh_lines
from unmask.editing.merging.hunks import Hunk
from unmask.editing.merging.joins import Joiner
from unmask.editing.merging.outline import Original


def in_file_order(original: Original, hunks: Sequence[Hunk]) -> list[Hunk]:
    """An update may list its changes in any order. A hunk of uncertain place stays behind the one before it."""
    place, places = -1, {}
    for hunk in hunks:
        landmarks = _landmarks(original, hunk)
        if landmarks and landmarks == sorted(landmarks) and landmarks[-1] - landmarks[0] < 2 * len(hunk.lines) + 20:
            place = landmarks[0]
        places[hunk] = place
    return sorted(hunks, key=places.__getitem__)


def _landmarks(original: Original, hunk: Hunk) -> list[int]:
    """Lines that the file has just once, if the hunk opens or ends with one, or is a new version of one."""
    fresh = fresh_lines(original, hunk)
    own = [line for line in hunk.lines if line not in fresh and not line.closes]
    found = [original.with_text_and_indent(line) or original.with_name(line) for line in own]
    if not any(found):
        revised = Joiner(original, hunk, range(len(original.lines))).revised_line()
        found = [original.with_text(old) for _, old in revised]
    return [places[0] for places in found if len(places) == 1] if found and 1 in (len(found[0]), len(found[-1])) else []


def place_for(original: Original, hunk: Hunk, joiner: Joiner) -> tuple[int, bool]:
    """The line that a hunk of nothing but new lines goes before, and whether its markers say so."""
    lines, room, before = original.lines, joiner.room, hunk.marker_before
    first = next((line for line in hunk.lines if not line.is_preamble), hunk.lines[0])
    if before is None and hunk.marker_after is not None and not first.indent and not first.defines:
        return min(room.stop, room.start + (bool(lines) and lines[0].text.startswith("#!"))), True
    if before is not None and room.start and (before or first.indent):
        # The marker stands for the rest of a block: a deeper one, or the one that the hunk belongs to.
        inside = first.indent + (before > first.indent)
        outside = (i for i in room if lines[i].indent < (first.indent if lines[i].closes else inside))
        return next(outside, room.stop), True
    if not lines or (before is not None and hunk.marker_after is None):
        return next((index + 1 for index in reversed(room) if lines[index].indent >= first.indent), room.stop), True
    kin = [line for line in joiner.alike(first) if line.defines == first.defines]
    nearest = max(kin, key=lambda line: (original.likeness(first.words, line.words), line.index), default=None)
    return min(room.stop, nearest.end) if nearest else room.stop, False
