"""Puts the latest diffs into words. Small models follow those, where they would copy a diff."""

import itertools
import os
import re
from typing import NamedTuple

_LATEST = 3
_PIECE = re.compile(r"\w+|\W")
_STRING = r"""(?<!f)(?:"[^"\n]*"|'[^'\n]*')"""
_NAME = re.compile(r"[^\W\d][\w.]*")


class Renaming(NamedTuple):
    old: str
    new: str

    def applied_to(self, code: str) -> str:
        """Strings stay as they are, and so do attributes of the same name."""
        name = rf"{_STRING}|(?<![\w.]){re.escape(self.old)}\b"
        return re.sub(name, lambda found: self.new if found[0] == self.old else found[0], code)


def renaming(history: str, code: str) -> Renaming | None:
    """If one name has just been changed to another and the code still has the first."""
    for old, new in reversed(_changes(history)):
        before = _PIECE.findall(old)
        after = _PIECE.findall(new)
        start = len(os.path.commonprefix([before, after]))  # noqa: RUF071
        end = len(os.path.commonprefix([before[start:][::-1], after[start:][::-1]]))  # noqa: RUF071
        gone, come = ("".join(side[start : len(side) - end]) for side in (before, after))
        if _NAME.fullmatch(gone) and _NAME.fullmatch(come) and re.search(rf"\b{re.escape(gone)}\b", code):
            return Renaming(gone, come)
    return None


def described(history: str) -> str:
    return " ".join(
        f"I changed `{old}` to `{new}`." if old and new else f"I {'added' if new else 'removed'} `{old or new}`."
        for old, new in _changes(history)
    )


def _changes(history: str) -> list[tuple[str, str]]:
    rows = [row for row in history.split("\n") if not row.startswith(("--- ", "+++ "))]
    runs = [list(run) for changed, run in itertools.groupby(rows, lambda row: row[:1] in ("+", "-")) if changed]
    sides = [["\n".join(row[1:] for row in run if row[0] == sign).strip() for sign in "-+"] for run in runs]
    return [(old, new) for old, new in sides if old != new][-_LATEST:]
