"""Finds the lines of an update that are the file's own, as the chain of matches with the best score."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from unmask.editing.merging.fresh import fresh_lines
from unmask.editing.merging.hunks import Hunk
from unmask.editing.merging.outline import Line, Original

Anchors = list[tuple[Line, Line]]  # a line of the hunk, and the file's

_MATCHES_IN_ALL = (
    10_000  # shared among the update's lines; a line with more than its share is sought near its neighbours
)
_NEARBY = 6
_DEFINITION_WEIGHT = 10.0
_IMPLAUSIBLE = 5.0


@dataclass(eq=False, slots=True)
class _Link:
    score: float
    hunk: Hunk
    new: Line
    old: Line
    before: "_Link | None"


class _Links:
    """The best chain that ends at each line of the file."""

    def __init__(self) -> None:
        self._places: list[int] = []
        self.links: list[_Link] = []

    def before(self, place: int, count: int) -> list[_Link]:
        stop = bisect.bisect_left(self._places, place)
        return self.links[max(0, stop - count) : stop]

    def add(self, link: _Link) -> None:
        at = bisect.bisect_left(self._places, link.old.index)
        taken = self._places[at : at + 1] == [link.old.index]
        if not taken or link.score > self.links[at].score:
            self._replace(at, at + taken, link)

    def add_if_best(self, link: _Link) -> None:
        """Keeps scores rising with the place, so that the nearest chain before any place is the best one."""
        if any(link.score <= other.score + 1e-9 for other in self.before(link.old.index + 1, 1)):
            return
        start = stop = bisect.bisect_left(self._places, link.old.index)
        while stop < len(self.links) and self.links[stop].score <= link.score:
            stop += 1
        self._replace(start, stop, link)

    def _replace(self, start: int, stop: int, link: _Link) -> None:
        self._places[start:stop], self.links[start:stop] = [link.old.index], [link]


def find_anchors(original: Original, hunks: Sequence[Hunk]) -> dict[Hunk, Anchors]:
    share = max(_NEARBY, _MATCHES_IN_ALL // max(1, sum(len(hunk.lines) for hunk in hunks)))
    finished = _Links()
    for hunk in hunks:
        for link in _chains(original, hunk, finished, share):
            finished.add_if_best(link)
    anchors: dict[Hunk, Anchors] = {hunk: [] for hunk in hunks}
    last = finished.links[-1] if finished.links else None
    while last:
        anchors[last.hunk].append((last.new, last.old))
        last = last.before
    return {hunk: pairs[::-1] for hunk, pairs in anchors.items()}


def _chains(original: Original, hunk: Hunk, finished: _Links, share: int) -> list[_Link]:
    fresh = fresh_lines(original, hunk)
    places = {line: _places(original, line) for line in hunk.lines if line not in fresh}
    rare_ahead: dict[Line, Sequence[int]] = {}
    ahead: Sequence[int] = ()
    for line in reversed(places):
        rare_ahead[line] = ahead
        ahead = places[line] if 0 < len(places[line]) <= _NEARBY else ahead
    # With no marker after it, a hunk would rather end the file.
    lateness = 1e-7 if hunk.marker_after is None and hunk.marker_before == 0 else 0.0

    own, leaders = _Links(), finished.links[-1:]
    for new, everywhere in places.items():
        sought = everywhere if len(everywhere) <= share else _near(everywhere, leaders, rare_ahead[new], share)
        made = []
        for old in (original.lines[place] for place in sought):
            if not (weight := _weight(original, new, old)):
                continue
            rivals = [*finished.before(old.index, 1), *own.before(old.index, _NEARBY), *leaders]
            ways = [(link.score - _cost(link, hunk, new, old), link) for link in rivals if link.old.index < old.index]
            score, before = max([(0.0, None), *ways], key=lambda way: way[0])
            made.append(_Link(score + weight + lateness * old.index, hunk, new, old, before))
        for link in made:
            own.add(link)
        leaders = sorted([*leaders, *made], key=lambda link: -link.score)[:3]
    return own.links


def _places(original: Original, line: Line) -> Sequence[int]:
    exact = original.with_text_and_indent(line)
    return exact if exact or line.closes else original.with_name(line) or original.with_text(line)


def _near(places: Sequence[int], leaders: Sequence[_Link], ahead: Sequence[int], share: int) -> list[int]:
    """Those just after the best chains so far, and just before the next rare line."""
    found: set[int] = set()
    for start in [bisect.bisect_right(places, link.old.index) for link in leaders] or [0]:
        found.update(places[start : start + share // 3])
    for stop in (bisect.bisect_left(places, place) for place in ahead):
        found.update(places[max(0, stop - 3) : stop])
    return sorted(found)


def _weight(original: Original, new: Line, old: Line) -> float:
    """How strongly two lines that read alike suggest that they are one."""
    at_home = new.parent is None or (old.parent is not None and _same_block(original, new.parent, old.parent))
    if new.closes:
        return 0.3 * at_home
    weight = max(0.25, min(1.0, len(new.words) / 4))
    if new.defines and old.defines:
        unique = len(original.with_name(new)) == 1
        weight = (_DEFINITION_WEIGHT if unique else 1.0) * (1 if new.text == old.text else 0.6)
    if at_home and new.indent == old.indent:
        return weight * (2 if new.index == 0 and len(original.with_text(new)) == 1 else 1)  # hunks open with context
    return 0.5 * min(1.0, weight) * (len(original.with_text(new)) == 1)


def _same_block(original: Original, new: Line, old: Line) -> bool:
    if new.text == old.text or (new.subject and new.subject == old.subject):
        return True
    return new.indent == old.indent and not original.with_text(new) and original.likeness(new.words, old.words) >= 0.5


def _cost(link: _Link, hunk: Hunk, new: Line, old: Line) -> float:
    """Of the deletion that lies between two matches. What a marker skips is free."""
    if link.hunk is not hunk:
        return _IMPLAUSIBLE * (new.closes and new.parent is not None)
    removed, added = old.index - link.old.index - 1, new.index - link.new.index - 1
    enters = old.parent is not None and old.parent.index > link.old.index
    enters_too = new.parent is not None and new.parent.index > link.new.index
    if enters != enters_too and (enters or new.closes):
        return _IMPLAUSIBLE if new.indent >= old.indent else 0.2 + 0.1 * removed
    if not removed and not added:
        return -0.25  # a run says more than its lines do apart
    if not removed or new.closes:
        return 0.001 * removed
    if not added:
        return 0.15 + 0.005 * removed
    return min(2.5, 0.1 * min(removed, 5) + 0.08 * max(0, removed - added)) + 0.001 * removed
