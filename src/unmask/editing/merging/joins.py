"""Where a hunk opens or ends with lines of its own: do they come beside the file's lines, or in their place?"""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass

from unmask.editing.merging.anchors import Anchors
from unmask.editing.merging.fresh import fresh_lines
from unmask.editing.merging.hunks import Hunk
from unmask.editing.merging.outline import Line, Original, words_of

SURE, LIKELY, POSSIBLE, UNLIKELY = 3, 2, 1, 0

_EXIT = re.compile(r"(?:return|raise|throw)\b")
_REACH = 40  # lines that a guess may span


@dataclass(frozen=True)
class Join:
    """The file's lines are replaced as far as `sure`, and perhaps as far as `perhaps`."""

    sure: int
    perhaps: int
    likely: bool = False


class Joiner:
    """Finds both joins of one hunk, within the lines that its neighbours leave."""

    def __init__(self, original: Original, hunk: Hunk, room: range) -> None:
        self._original = original
        self._old = original.lines
        self._hunk = hunk
        self.room = room
        self._fresh = fresh_lines(original, hunk)

    def revised_line(self) -> Anchors:
        """For a hunk with no anchor: the line that one of its own is a new version of."""
        for new in self._hunk.lines[:_REACH]:
            if new in self._fresh or new.closes or not (alike := self.alike(new)):
                continue
            best = alike[0]
            rival = next((self._original.likeness(new.words, old.words) for old in alike if old.text != best.text), 0.0)
            likeness = self._original.likeness(new.words, best.words)
            renamed = new.defines and best.defines and likeness > rival
            if renamed or (self._revises(new, best) >= LIKELY and likeness >= rival + 0.1):
                return [(new, best)]
        return []

    def alike(self, new: Line) -> list[Line]:
        """Lines at the same indentation that share its rarest words, the most alike first."""
        found: set[int] = set()
        for places in sorted(filter(None, map(self._original.with_word, sorted(new.words))), key=len)[:3]:
            start = bisect.bisect_left(places, self.room.start)
            found.update(place for place in places[start : start + _REACH] if place in self.room)
        level = [self._old[place] for place in sorted(found) if self._old[place].indent == new.indent]
        return sorted(level, key=lambda old: -self._original.likeness(new.words, old.words))

    def opening(self, anchor: Line, twin: Line) -> Join:
        """Walks back from the first anchor."""
        sure = at = twin.index
        certainty, index = SURE, anchor.index
        while index and at > self.room.start:
            new = self._hunk.lines[index - 1]
            new = new.ancestor(min(new.indent, self._hunk.lines[index].indent))
            index = new.index
            holds_anchor = new.end > anchor.index
            old = (twin if holds_anchor else self._old[at - 1]).ancestor(new.indent)
            if new in self._fresh or old.indent != new.indent or not self.room.start <= old.index < at:
                continue
            if verdict := SURE if holds_anchor and anchor.indent == twin.indent else self._revises(new, old):
                certainty, at = SURE if holds_anchor and verdict == SURE else min(certainty, verdict), old.index
                sure = at if certainty == SURE else sure
        opens_file = self._hunk.marker_before is None and not self.room.start and anchor.index and at < _REACH
        if opens_file and at and self._revises(self._hunk.lines[0], self._old[0]) >= LIKELY:
            return Join(sure, 0, likely=True)
        if sure == at and anchor.index and (far := self._echo(self._hunk.lines[0], range(at - 1, at - _REACH, -1))):
            return Join(sure, far.index)
        return Join(sure, at, certainty >= LIKELY)

    def ending(self, anchor: Line, twin: Line) -> Join:
        """Walks on from the last anchor."""
        sure = at = self._past(anchor, twin)
        certainty, rest = SURE, self._hunk.lines[anchor.index + 1 :]
        if anchor.text != twin.text and (header := self._header(self._hunk.lines, anchor)):
            rest = rest[len(header) - 1 :]
        for new in rest:
            if at >= self.room.stop:
                break
            if (new.closes or new.indent < self._old[at].indent) and self._ends_block(new, anchor, at):
                sure = at = self._past_deeper(at, new.indent)
                certainty = SURE
            if at < self.room.stop and new not in self._fresh and (verdict := self._revises(new, self._old[at])):
                certainty, at = min(certainty, verdict), self._past(new, self._old[at])
                sure = at if certainty == SURE else sure
        if rest and sure < self.room.stop:
            end, verdict = self._rest_of_block(rest, sure)
            if verdict == SURE:
                return Join(end, max(at, end))
            if verdict and end > at:
                return Join(sure, end, verdict >= LIKELY)
            if sure == at and (far := self._echo(rest[-1], range(at, at + _REACH))):
                return Join(sure, self._past(rest[-1], far))
        return Join(sure, at, certainty >= LIKELY)

    def _revises(self, new: Line, old: Line) -> int:
        """How sure it is that a line is a new version of another, and not one more of its kind."""
        if new.indent != old.indent or new.closes != old.closes or new.is_comment != old.is_comment:
            return UNLIKELY
        if new.closes:
            return SURE * (new.parent is None or new.parent not in self._fresh) * (new.text[0] == old.text[0])
        if new.text == old.text:
            return SURE
        near = self._old[max(0, old.index - 4) : old.index + 5]
        siblings = [line for line in near if line.parent is old.parent and line.text != old.text and not line.closes]
        share, likeness = self._original.share, self._original.likeness(new.words, old.words)
        lead = share(new.words, old.words) - max((share(new.words, line.words) for line in siblings), default=0.0)
        if new.is_comment:
            return LIKELY if likeness >= 0.15 else POSSIBLE
        if new.subject and new.subject == old.subject and all(line.subject != new.subject for line in siblings):
            return SURE if not new.calls or likeness >= 0.6 else LIKELY if likeness >= 0.3 else POSSIBLE
        if (new.opens or new.unclosed > 0) != old.opens and likeness < 0.6:
            return UNLIKELY
        if new.subject and old.subject and new.subject != old.subject:
            enough = 0.45 if new.calls and old.calls else 0.6
            return UNLIKELY if lead < 0.2 or likeness < 0.35 else LIKELY if likeness >= enough else POSSIBLE
        if lead < 0.1:
            return POSSIBLE if likeness >= 0.7 else UNLIKELY
        if likeness >= 0.65 and lead >= 0.2:
            return SURE
        alone_of_its_kind = [line.keyword for line in (old, *siblings)].count(new.keyword) == 1
        if likeness >= 0.4 or (new.keyword == old.keyword and alone_of_its_kind):
            return LIKELY
        return POSSIBLE if likeness >= 0.15 else UNLIKELY

    def _past(self, new: Line, old: Line) -> int:
        """The line after those that `new` stands for: a whole statement, or as much of its header as is shown."""
        end = old.index + 1
        if new.text != old.text and (header := self._header(self._hunk.lines, new)):
            if header[-1].opens:
                end = (self._header(self._old, old) or [old])[-1].index + 1
            elif old.unclosed > 0:
                end = old.end
        return min(end, self.room.stop)

    @staticmethod
    def _header(lines: Sequence[Line], first: Line) -> Sequence[Line]:
        """As far as its round brackets go, for a signature may take several lines. Nothing, if they stay open."""
        depth = 0
        for line in lines[first.index : min(first.end, first.index + _REACH)]:
            depth += line.text.count("(") - line.text.count(")")
            if depth <= 0 and (line.opens or line.unclosed <= 0):
                return lines[first.index : line.index + 1] if line.opens else [first] * (line is first)
        return []

    def _ends_block(self, new: Line, anchor: Line, at: int) -> bool:
        """Whether the hunk goes on past the end of the block that the file is still in."""
        if new.closes:
            return new.parent is None or new.parent.index <= anchor.index
        if self._hunk.leaves_open(new) and new.opens:
            return False
        return self._hunk.lines[new.index - 1].indent >= self._old[at].indent and new.index > anchor.index + 1

    def _past_deeper(self, at: int, indent: int) -> int:
        while at < self.room.stop and self._old[at].indent > indent:
            at += 1
        return at

    def _rest_of_block(self, rest: Sequence[Line], at: int) -> tuple[int, int]:
        """Where the file's block ends, and how sure it is that the hunk's last lines replace what is left of it."""
        old, marker = self._old[at], self._hunk.marker_after
        last = rest[-1].ancestor(old.indent)
        if old.closes or last.indent != old.indent or not old.indent or (marker or 0) >= old.indent:
            return at, UNLIKELY
        if _EXIT.match(last.text) and not self._hunk.leaves_open(last):
            return self._past_deeper(at, old.indent - 1), SURE  # it could not be reached
        if last.parent is None or self._hunk.leaves_open(last.parent):
            return at, UNLIKELY
        end = self._past_deeper(at, old.indent - 1)
        share = self._original.share(words_of(self._old[at:end]), words_of(rest))
        return end, LIKELY if share >= 0.6 else POSSIBLE if share >= 0.35 else UNLIKELY

    def _echo(self, new: Line, places: range) -> Line | None:
        """A line further off in the same block: this one, used as context, or what it assigned before."""
        for distance, place in enumerate(places):
            if place not in self.room or (old := self._old[place]).indent < new.indent or new in self._fresh:
                return None
            reassigned = distance < 3 and new.subject and new.subject == old.subject and not new.calls
            if old.indent == new.indent and not new.closes and (old.text == new.text or reassigned):
                return old
        return None
