"""What can be wrong with a page, in the words that the user and the model read."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass

MAX_LISTED = 3
MAX_LENGTH = 300  # characters of one

_LOOKUP = re.compile(r"""getElementById\(["'`]([\w-]+)["'`]\)""")


class Harm(enum.IntEnum):
    FLAW = 1  # the page may work in part
    DEAD = 2  # it shows nothing, or its script never starts
    RUIN = 3  # it hangs, or is not whole


@dataclass(frozen=True)
class Problem:
    text: str
    harm: Harm = Harm.FLAW
    line: int | None = None


CUT_OFF = Problem("The page is cut off.", Harm.RUIN)
HANGS = Problem("The page hangs, crashes or goes to another address.", Harm.RUIN)
RELOADS = Problem('A button submits its form, which reloads the page. Give it type="button".')
BLANK = Problem("The page stays blank.", Harm.DEAD)
EMPTY_CANVAS = Problem("Nothing is drawn on the canvas.")
IDLE_BUTTONS = Problem("No button does anything.")


def described(problems: Sequence[Problem], page: str) -> list[str]:
    """The first few, each with its line of the page. Their text is the page's own, and so may be of any length."""
    rows = page.split("\n")
    texts = []
    for problem in problems[:MAX_LISTED]:
        text = problem.text
        if problem.line and problem.line <= len(rows):
            row = rows[problem.line - 1].strip()
            text = f"{text.removesuffix('.')}, at line {problem.line}: `{row}`{_missing_element(row, page)}"
        text = " ".join(text.encode(errors="replace").decode().split())
        texts.append(text if len(text) <= MAX_LENGTH else f"{text[: MAX_LENGTH - 1]}…")
    return texts


def _missing_element(row: str, page: str) -> str:
    """A small model blames a null on anything but this."""
    sought = _LOOKUP.search(row)
    if not sought or re.search(rf"""\bid\s*=\s*["'`]?{sought[1]}(?![\w-])""", page):
        return ""
    return f" No element has the id {sought[1]}."


def badness(problems: Sequence[Problem]) -> tuple[int, int]:
    return max((problem.harm for problem in problems), default=0), len(problems)
