"""Turns what a model writes for a region into text that can take its place."""

import itertools
import os
import re
from collections import Counter

from unmask.editing.changes import renaming
from unmask.editing.context import newline_of, unix
from unmask.editing.merging.lines import margin, unclosed
from unmask.editing.omitted import restored
from unmask.editing.tags import Edit


class Region:
    """Models do best with code that is flush left and has Unix newlines, so they get that, and the rest is put back."""

    def __init__(self, text: str, around: str = "") -> None:
        """The code `around` it shows the file's newlines where the region has none."""
        self.text = text
        ended = text + "\n" * text.endswith("\r")
        self._newline = newline_of(ended if "\n" in ended else around)
        rows = text.split("\n")
        filled = [index for index, row in enumerate(rows) if row.strip()] or [len(rows)]
        self._above = rows[: filled[0]]
        self._rows = rows[filled[0] : filled[-1] + 1]
        self._below = rows[filled[-1] + 1 :]
        self._margin = os.path.commonprefix([margin(row) for row in self._rows if row.strip()])  # noqa: RUF071
        self.shown = "\n".join(map(self._flush, self._rows))
        self.fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"(?m)^[ \t]*(`{3,})", unix(text)))])

    def replaced_by(self, code: str) -> str:
        """Lines that have not changed keep their bytes."""
        own: dict[str, list[str]] = {}
        for row in reversed(self._rows):
            own.setdefault(self._flush(row), []).append(row.removesuffix("\r"))
        rows = [
            same.pop() if (same := own.get(row.rstrip())) else self._margin * bool(row.strip()) + row
            for row in code.strip("\n").split("\n")
        ]
        if not self._rows:
            return self._newline.join(rows)
        last_return = "\r" * self._rows[-1].endswith("\r")
        return "\n".join([*self._above, self._newline.join(rows) + last_return, *self._below])

    def _flush(self, row: str) -> str:
        return row.removeprefix(self._margin).rstrip()


class Rewritten:
    """Holds the text until it is complete. Short of that nothing changes: part of a region would delete the rest."""

    def __init__(self, region: Region, asked: Edit, wrapping: tuple[str, str]) -> None:
        self._region = region
        self._asked = asked
        self._wrapping = wrapping
        self._text = "\n"
        self.stopped = False

    def add(self, text: str) -> str:
        self._text += text
        self.stopped = f"\n{self._region.fence}" in self._text
        return ""

    def finish(self, whole: bool) -> str:
        region = self._region
        code = unix(self._text).partition(f"\n{region.fence}")[0]
        is_complete = self.stopped or (whole and not self._breaks_off(code))
        code = restored(region.shown, code.strip("\n"), self._asked.instruction) if is_complete and code.strip() else ""
        renamed = None if self._asked.instruction else renaming(self._asked.history, region.shown)
        if renamed and code and code.count("\n") < region.shown.count("\n"):  # a renaming deletes no line
            code = renamed.applied_to(region.shown)
        changed = code.strip() not in ("", region.shown.strip()) and not self._strayed(code)
        return (region.replaced_by(code) if changed else region.text).join(self._wrapping)

    def _breaks_off(self, code: str) -> bool:
        """Whether an answer that ended without its fence stops in the middle of a line or a bracket."""
        last = code.rstrip().rpartition("\n")[2].strip()
        olds = [row.strip() for row in self._region.shown.split("\n")]
        is_stump = last not in olds and any(old.startswith(last) for old in olds)
        stops_early = last in olds[:-1] and olds[-1] not in map(str.strip, code.split("\n"))
        return is_stump or stops_early or unclosed(code) != unclosed(self._region.shown)

    def _strayed(self, code: str) -> bool:
        """Whether the model wrote out the region's surroundings or, unasked, threw most of it away."""
        old, new, before, after = (
            [row.strip() for row in text.split("\n") if row.strip()]
            for text in (self._region.shown, code, self._asked.before, self._asked.after)
        )
        if new[0] not in old and new[0] in before and (new[0] == before[0] or not set(old[:1]).isdisjoint(new)):
            return True
        if len(after) > 1 and after[:2] in map(list, itertools.pairwise(new)) and after[1] not in old:
            return True
        had, has = (Counter(re.findall(r"\w+", text)) for text in (self._region.shown, code))
        return not self._asked.instruction and (had - has).total() > max(3, 0.4 * had.total())
