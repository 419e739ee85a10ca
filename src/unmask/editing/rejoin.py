"""Ends the middle where it runs into the suffix."""

import difflib
import itertools
import re
from collections.abc import Sequence

from unmask.editing.merging.lines import margin, outline, unclosed, width

_INDENTED_BLANK_LINE = re.compile(r"\n[ \t]+\n\Z")
_LINES_AHEAD = 4
_GOES_ON = ("else", "elif", "except", "finally", "end", "</")
_LONGEST_COMPARED = 200


class Rejoin:
    """A model that reads left to right does not stop at the gap's end: it goes on to write the suffix again.

    Text is let out a line at a time, and the result does not depend on the pieces that it comes in.
    """

    def __init__(
        self, prefix: str, suffix: str, stops: Sequence[str], newline: str, repeated: int = 0, untrained: bool = False
    ) -> None:
        """The model's first `repeated` characters are the prefix's last, and are dropped.

        An `untrained` model never learnt to fill gaps. It writes in a fence, and soon strays from the suffix.
        """
        self._stops = stops
        self._newline = newline
        self._repeated = repeated
        self._untrained = untrained
        self._fenced = untrained and prefix.count("```") % 2 == 0
        self._indent: int | None = None  # of the middle's first line
        self._line_so_far = prefix.rpartition("\n")[2]
        self._space = suffix[: len(suffix) - len(suffix.lstrip())]
        rest, *below = suffix.split("\n", 8 * _LINES_AHEAD)[: 8 * _LINES_AHEAD]
        self._rest = rest.strip()  # of the line that the gap is in
        self._inline = bool(self._rest and self._line_so_far.strip())
        ahead = below if self._inline else [self._line_so_far + rest] * bool(self._rest) + below
        self._ahead = [line.rstrip() for line in ahead if line.strip()][:_LINES_AHEAD]
        self._text = ""
        self._judged = self._sent = self._depth = 0
        self._deeper = self.stopped = False

    def add(self, text: str) -> str:
        fresh = text[self._repeated :]
        self._repeated = max(0, self._repeated - len(text))
        for character in "" if self.stopped else fresh:
            self._text += character
            if stop := self._stop_at_the_end():
                self._text = self._text.removesuffix(stop)
                end = self._end_in_last_line(whole=True)
                ends_line = stop[0] == "\n" and "\n" not in self._stops
                return self._close(len(self._text) if end is None else end, whole=ends_line)
            if character == "\n" and (end := self._end_in_last_line(whole=True)) is not None:
                return self._close(end, whole=True)
        return self._send(len(self._text[: max(0, self._judged - max(map(len, self._stops), default=0))].rstrip()))

    def finish(self, whole: bool) -> str:
        if self.stopped:
            return ""
        end = self._end_in_last_line(whole)
        rest = self._close(len(self._text) if end is None else end, whole)
        self.stopped = whole
        return rest

    def _stop_at_the_end(self) -> str:
        """Editors stop at a blank line with one space in it. Models indent theirs further."""
        stops = [stop for stop in self._stops if self._text.endswith(stop)]
        if "\n \n" in self._stops and self._text.endswith("\n"):
            stops += _INDENTED_BLANK_LINE.findall(self._text, max(0, self._judged - 1))
        return max(stops, key=len, default="")

    def _end_in_last_line(self, whole: bool) -> int | None:
        start = self._judged
        line = self._text[self._judged :].rstrip()
        depth = self._depth
        self._judged = len(self._text)
        self._depth += unclosed(line)
        if self._fenced and line.lstrip().startswith("```"):
            return start
        if self._rest and (start == 0 or self._inline):
            if (at := self._start_of_rest(line, depth)) is not None:
                return start + at
            if self._inline:
                in_brackets = self._text.startswith("\n") and self._line_so_far.rstrip().endswith(("(", "[", "{"))
                return start + len(line) if self._depth <= 0 and not in_brackets else None
        whole_line = self._line_so_far + line if start == 0 else line
        if not whole_line.strip():
            return None
        begun = start == 0 and self._line_so_far.strip()
        if not begun and self._is_past_the_gap(whole_line, depth, whole):
            return start
        self._indent = width(whole_line) if self._indent is None else self._indent
        self._deeper = width(whole_line) > self._indent and not whole_line.endswith(":")
        return len(self._text) if self._untrained and self._ends_statement(whole_line) else None

    def _ends_statement(self, line: str) -> bool:
        """Where the block goes on below the gap, one statement is enough."""
        if not self._ahead or self._indent is None or width(self._ahead[0]) < self._indent:
            return False
        if width(self._ahead[0]) > self._indent:
            return True  # the suffix is its body
        closed = self._depth <= 0 and width(line) == self._indent
        return closed and not line.endswith((":", ",", "\\")) and not outline([line])[0].is_preamble

    def _start_of_rest(self, line: str, depth: int) -> int | None:
        """Where the model has got to what follows the gap on its own line."""
        if not self._inline:
            return len(line) - len(self._rest) if line.endswith(self._rest) else None
        rest = self._rest
        balanced = []
        for at, character in enumerate(line):
            if depth <= 0:
                balanced.append(at)
            if (depth := depth + unclosed(character)) < 0 and character in rest:  # the suffix closes that bracket
                return len(line[:at].removesuffix(rest.partition(character)[0]))
        overlapping = (at for at in balanced if len(line) - at <= len(rest) and rest.startswith(line[at:]))
        holding = (at for at in reversed(balanced) if line.startswith(rest, at))
        return next(itertools.chain(overlapping, holding), None)

    def _is_past_the_gap(self, line: str, depth: int, whole: bool) -> bool:
        if not self._ahead or depth > 0:
            return False
        following = self._ahead[0]
        if line == following or (not whole and following.startswith(line)):
            return True
        if self._indent is None:
            return False
        if self._untrained and self._indent == width(following) == width(line) and self._deeper:
            return not line.lstrip().startswith(_GOES_ON)
        if width(line) < width(following) or (line in self._ahead and len(line.split()) > 1):
            return True
        alike = difflib.SequenceMatcher(None, line.strip()[:_LONGEST_COMPARED], following.strip()[:_LONGEST_COMPARED])
        return margin(line) == margin(following) and alike.ratio() >= 0.75

    def _close(self, end: int, whole: bool) -> str:
        """Ends the middle with just the white space that the suffix does not bring."""
        middle = self._text[:end]
        at_line_start = end == len(self._text) or self._text[:end].endswith("\n")
        if "\n" in self._space:
            middle = middle.rstrip()
        elif self._rest and not self._inline and at_line_start and whole:
            middle = middle.rstrip() and f"{middle.rstrip()}\n{self._line_so_far}"
        elif self._space:
            middle = middle.rstrip(" \t")
        self._text = middle
        self.stopped = True
        return self._send(len(middle))

    def _send(self, end: int) -> str:
        text = self._text[self._sent : end]
        self._sent = max(self._sent, end)
        return text.replace("\n", self._newline)
