"""Turns what a model writes for a region into text that can take its place."""

import os
import re

from unmask.editing.context import newline_of, unix
from unmask.editing.merging.outline import margin


class Region:
    """Models do best with code that is flush left and has Unix newlines, so they get that, and the rest is put back."""

    def __init__(self, text: str) -> None:
        self.text = text
        rows = text.split("\n")
        filled = [index for index, row in enumerate(rows) if row.strip()] or [len(rows)]
        self._above, self._rows, self._below = (
            rows[: filled[0]],
            rows[filled[0] : filled[-1] + 1],
            rows[filled[-1] + 1 :],
        )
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
            return newline_of(self.text).join(rows)
        last_return = "\r" * self._rows[-1].endswith("\r")
        return "\n".join(
            [*self._above, newline_of(self.text + "\n" * bool(last_return)).join(rows) + last_return, *self._below]
        )

    def _flush(self, row: str) -> str:
        return row.removeprefix(self._margin).rstrip()


class Rewritten:
    """Holds the text until its fence closes. Short of that nothing changes: part of a region would delete the rest."""

    def __init__(self, region: Region, cautious: bool, wrapping: tuple[str, str]) -> None:
        """`cautious` refuses a rewrite that keeps less than half of the lines."""
        self._region, self._cautious, self._wrapping = region, cautious, wrapping
        self._text = "\n"
        self.stopped = False

    def add(self, text: str) -> str:
        self._text += text
        self.stopped = f"\n{self._region.fence}" in self._text
        return ""

    def finish(self, whole: bool) -> str:
        region, code = self._region, unix(self._text).partition(f"\n{self._region.fence}")[0]
        old, new = region.shown.split("\n"), {line.strip() for line in code.split("\n")}
        strayed = self._cautious and 2 * sum(line.strip() in new for line in old) < len(old) - 2
        kept = not self.stopped or strayed or code.strip() in ("", region.shown.strip())
        return (region.text if kept else region.replaced_by(code)).join(self._wrapping)
