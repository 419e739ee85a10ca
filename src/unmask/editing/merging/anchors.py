"""Finds the lines of a hunk that are the file's own, as the chain of matches with the best score."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unmask.cancellation import check_cancelled
from unmask.editing.merging import refusals
from unmask.editing.merging.hunks import Hunk
from unmask.editing.merging.lines import Line, header_end, preamble_start
from unmask.editing.merging.refusals import UnclearUpdateError
from unmask.editing.merging.source import SourceFile

_COMMON = 16  # places; a line with more is sought only beside its neighbours
_NEARBY = 5  # chains that a match may extend, beside the best ones
_LEADERS = 3
_REACH = 60  # lines
_MARGIN = 0.45  # by which a place must beat any other
_LEAST = 1.0  # score of a place


class Anchor(NamedTuple):
    new: Line
    old: Line


@dataclass(frozen=True)
class Match:
    anchors: Sequence[Anchor] = ()
    score: float = 0.0
    refusal: UnclearUpdateError | None = None  # if the hunk can be read in another way too


@dataclass(eq=False, slots=True)
class _Link:
    score: float
    new: Line
    old: Line
    before: "_Link | None"
    first: Line  # of the file, at which the chain begins
    is_telling: bool  # every place of one of its lines was tried
    crosses: bool  # it deletes its way into another block


def match(file: SourceFile, hunk: Hunk, room: range) -> Match:
    """A line that the file has in another block may be context after a deletion, or be new and merely the same.

    So the hunk is read both eagerly and warily, and the two readings must agree.
    """
    links = _Chainer(file, hunk, is_wary=False).chains(room)
    top = max((link.score for link in links), default=0.0)
    links = [link for link in links if link.score < top - 1 or _has_the_closers(file, hunk, link)] or links
    best = max(links, key=lambda link: link.score, default=None)
    if best is None or best.score < _LEAST:
        return Match()
    refusal = None
    if best.crosses:
        wary = max(_Chainer(file, hunk, is_wary=True).chains(room), key=lambda link: link.score)
        if (wary.first, wary.old) != (best.first, best.old):
            refusal = refusals.new_or_context(best.first if wary.old is best.old else best.old)
    apart = [link for link in links if link.old.index < best.first.index or link.first.index > best.old.index]
    rival = max(apart, key=lambda link: link.score, default=None)
    opening = _opening(file, hunk, links)
    if rival and opening is not best.first and (rival.score > best.score - _MARGIN or not best.is_telling):
        refusal = refusals.two_places(hunk.lines[0], best.first, rival.first)
    if opening and opening.index > best.old.index:
        refusal = refusals.two_places(hunk.lines[0], best.first, opening)

    anchors = []
    link: _Link | None = best
    while link:
        anchors.append(Anchor(link.new, link.old))
        link = link.before
    return Match(anchors[::-1], best.score, refusal)


def _opening(file: SourceFile, hunk: Hunk, links: Sequence[_Link]) -> Line | None:
    """The file's only line that reads like the hunk's first. Hunks open with context, so it says much."""
    first = hunk.lines[0]
    if len(file.with_text(first.text)) != 1:
        return None
    return next((link.old for link in links if link.new is first and link.old.indent == first.indent), None)


def _has_the_closers(file: SourceFile, hunk: Hunk, link: _Link) -> bool:
    """Whether the closing lines that a hunk opens with stand anywhere close above a chain."""
    closers = [(line.text, line.indent) for line in itertools.takewhile(lambda line: line.is_bare, hunk.lines[:3])]
    for index in range(link.first.index - 1, max(-1, link.first.index - _REACH), -1) if closers else ():
        if [(line.text, line.indent) for line in file.lines[max(0, index + 1 - len(closers)) : index + 1]] == closers:
            return True
        if file.lines[index].indent < min(closers[-1][1], hunk.lines[-1].indent, link.first.indent):
            return False
    return not closers or link.first.index >= _REACH


def fresh_lines(file: SourceFile, hunk: Hunk) -> set[Line]:
    """Those of definitions that the file lacks. However much they resemble the file's, they are new."""
    fresh: set[Line] = set()
    texts = {line.text for line in hunk.lines}
    for line in hunk.lines:
        check_cancelled()
        if not line.defines or line in fresh or hunk.leaves_open(line):
            continue
        if _is_new(file, hunk, line, texts) and not _is_renamed(file, hunk, line, texts):
            preamble = hunk.lines[preamble_start(hunk.lines, line) : line.index]
            fresh.update(own for own in preamble if len(file.with_text(own.text)) != 1 or _is_plain_attribute(own))
            fresh.update(hunk.lines[line.index : line.end])
    return fresh


def _is_plain_attribute(line: Line) -> bool:
    """Such as `@Override` or `#[test]`, which any definition may have."""
    return not line.is_comment and len(line.words) == 1


def _is_new(file: SourceFile, hunk: Hunk, line: Line, texts: set[str]) -> bool:
    if file.with_text(line.text):
        return False
    above = hunk.lines[line.index - 1].text if line.index else ""
    if above.endswith(".setter") and not file.with_text(above):
        return True
    return all(file.lines[place].text in texts for place in file.with_name(line)[:_COMMON])  # an overload


def _is_renamed(file: SourceFile, hunk: Hunk, line: Line, texts: set[str]) -> bool:
    """Whether its body is, line for line, that of a block which the hunk does not show."""
    body = hunk.lines[header_end(hunk.lines, line) : line.end]
    offset, own = next(((at, own) for at, own in enumerate(body) if len(file.with_text(own.text)) == 1), (0, None))
    start = file.with_text(own.text)[0] - offset if own else 0
    if start < 1 or [old.text for old in file.lines[start : start + len(body)]] != [new.text for new in body]:
        return False
    header = file.lines[start].parent
    return header is None or header.text not in texts


class _Places:
    """Where the file has a line, within some room. A line may be everywhere, so the list is never copied."""

    def __init__(self, places: Sequence[int], room: range) -> None:
        self._places = places
        self._start = bisect.bisect_left(places, room.start)
        self._stop = bisect.bisect_left(places, room.stop)
        self.count = self._stop - self._start

    def all(self) -> Sequence[int]:
        return self._places[self._start : self._stop]

    def near(self, behind: Sequence[int], ahead: Sequence[int]) -> list[int]:
        """Those just after the best chains so far, and just before the next rare line."""
        starts = [bisect.bisect_right(self._places, place) for place in behind]
        starts += [bisect.bisect_left(self._places, place) - 2 for place in ahead]
        found = {at for start in starts or [self._start] for at in (start, start + 1)}
        return [self._places[at] for at in sorted(found) if self._start <= at < self._stop]


class _Chainer:
    def __init__(self, file: SourceFile, hunk: Hunk, is_wary: bool) -> None:
        self._file = file
        self._hunk = hunk
        self._is_wary = is_wary

    def chains(self, room: range) -> list[_Link]:
        """The best chain that ends at each line of the file."""
        file = self._file
        fresh = fresh_lines(file, self._hunk)
        sought = [line for line in self._hunk.lines if line not in fresh and not line.is_bare]
        places = [_Places(file.with_text(line.text) or file.with_name(line), room) for line in sought]
        rare_ahead: list[Sequence[int]] = [()] * len(sought)
        for at in range(len(sought) - 2, -1, -1):
            rare_ahead[at] = places[at + 1].all() if 0 < places[at + 1].count <= _COMMON else rare_ahead[at + 1]

        ends: list[int] = []
        links: dict[int, _Link] = {}
        leaders: list[_Link] = []
        latest: list[_Link] = []
        for new, own, ahead in zip(sought, places, rare_ahead, strict=True):
            check_cancelled()
            is_rare = own.count <= _COMMON
            made = []
            for place in own.all() if is_rare else own.near([link.old.index for link in leaders + latest], ahead):
                stop = bisect.bisect_left(ends, place)
                earlier = [links[end] for end in ends[max(0, stop - _NEARBY) : stop]]
                if link := self._extended(Anchor(new, file.lines[place]), earlier + leaders, is_rare):
                    made.append(link)
            for link in made:
                if link.old.index not in links:
                    bisect.insort(ends, link.old.index)
                elif links[link.old.index].score >= link.score:
                    continue
                links[link.old.index] = link
            leaders = sorted(leaders + made, key=lambda link: -link.score)[:_LEADERS]
            latest = made if is_rare and made else latest
        return list(links.values())

    def _extended(self, anchor: Anchor, chains: Sequence[_Link], is_rare: bool) -> _Link | None:
        new, old = anchor
        weight = self._weight(anchor)
        if not weight:
            return None
        best = _Link(weight, new, old, None, old, is_rare, crosses=False)
        for chain in chains:
            if chain.old.index >= old.index:
                continue
            cost, crosses = self._cost(chain, anchor)
            score = chain.score + weight - cost
            if score > best.score:
                best = _Link(score, new, old, chain, chain.first, is_rare or chain.is_telling, crosses or chain.crosses)
        return best

    def _weight(self, anchor: Anchor) -> float:
        """How strongly two lines that read alike suggest that they are one."""
        new, old = anchor
        is_unique = len(self._file.with_text(old.text)) == 1
        if new.indent != old.indent:
            return 0.5 * (is_unique and new.text == old.text)
        weight = 1.0 if self._is_at_home(anchor) else 0.6
        if old.defines and old.opens and len(self._file.with_name(old)) == 1:
            weight = 4.0 if new.text == old.text else 2.0
        if is_unique and new.index == 0:  # hunks open with context
            weight += 1.0
        return weight + self._agreement(anchor, -1) + self._agreement(anchor, 1)

    def _is_at_home(self, anchor: Anchor) -> bool:
        """Whether the blocks that hold the two lines could be one."""
        new = anchor.new.parent
        old = anchor.old.parent
        if new is None or self._file.with_text(new.text):
            return True
        if old is None or new.indent != old.indent:
            return False
        return (new.defines and old.defines) or self._file.likeness(new.words, old.words) >= 0.3

    def _agreement(self, anchor: Anchor, step: int) -> float:
        """What the closing lines next to a match add to it."""
        for distance in range(1, 4):
            at_new = anchor.new.index + step * distance
            at_old = anchor.old.index + step * distance
            if not (0 <= at_new < len(self._hunk.lines) and 0 <= at_old < len(self._file.lines)):
                break
            new = self._hunk.lines[at_new]
            old = self._file.lines[at_old]
            if not (new.is_bare and (new.text, new.indent) == (old.text, old.indent)):
                break
        return 0.1 * (distance - 1)

    def _cost(self, chain: _Link, anchor: Anchor) -> tuple[float, bool]:
        """Of the deletion between two matches, and whether it ends in another block than it begins."""
        new, old = anchor
        missing = old.index - chain.old.index - 1
        added = new.index - chain.new.index - 1
        if not missing:
            return (0.0 if added else -0.1), False  # a run says more than its lines do apart
        slope = 0.1 * missing / (missing + 20)
        if added and self._may_be_a_marker(self._hunk.lines[new.index - 1], self._hunk.lines[chain.new.index + 1]):
            return slope, False
        entered = _opened_since(old, chain.old)
        shown = _opened_since(new, chain.new)
        enters = len(entered) > len(shown) or (bool(entered) and missing > added + 1)
        block = chain.old.parent
        leaves = not added and not chain.new.parent and block and chain.old.index + 1 < block.end < old.index
        if not (enters and new.indent >= old.indent) and not leaves:
            return 0.1 + slope, False
        if self._is_wary:
            return 1.2 + 0.5 * missing, True
        is_far = leaves or any(line.defines for line in entered)
        return min(0.3 + 0.05 * missing, 2.5 if is_far else 0.8) + slope, True

    def _may_be_a_marker(self, *lines: Line) -> bool:
        return any(line.is_comment and not self._file.with_text(line.text) for line in lines)


def _opened_since(line: Line, earlier: Line) -> list[Line]:
    """The blocks that hold a line, and begin after another."""
    blocks = []
    while line.parent and line.parent.index > earlier.index:
        line = line.parent
        blocks.append(line)
    return blocks
