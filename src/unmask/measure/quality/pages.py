"""Three pages that people ask for, opened in headless Chromium. A pass does not prove a page playable."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from unmask.measure.browser import check_confinement, find_chromium
from unmask.measure.quality.task import Ask, EvalTask, ItemVerdict, require, said, verdict

if TYPE_CHECKING:
    from unmask.measure.quality.visit import Gesture

_BRIEFS: dict[str, tuple[str, "Gesture"]] = {
    "tetris": (
        "a Tetris game in which the pieces appear at the bottom, float upward and stack against the top. It starts by "
        "itself; the left and right arrow keys move the piece, and the up arrow turns it",
        "keys",
    ),
    "desktop": (
        "a desktop operating system, with a dock of icons that open a calculator, a notepad and a file browser in "
        "windows that can be dragged, and a clock that shows the seconds",
        "icons",
    ),
    "galaxy": (
        "a spiral galaxy of 500 stars that turns on a canvas. The mouse pulls the stars towards it, and a click adds a "
        "black hole",
        "pointer",
    ),
}
_LOOKS = ["a dark look", "a bright, flat look", "the look of a 1980s computer", "pastel colours", "neon colours"]
NAMES = tuple(_BRIEFS)


class Pages(EvalTask[str]):
    protocol = "the page has no errors, draws, moves and answers input; this does not prove it playable"
    size = len(_LOOKS)

    def __init__(self, name: str) -> None:
        require("playwright", "measure", name)
        self.name = name
        self._chromium = find_chromium()
        check_confinement()
        self._brief, self._gesture = _BRIEFS[name]

    async def play(self, item: int, ask: Ask) -> str:
        prompt = (
            f"Write {self._brief}. Give it {_LOOKS[item]}. "
            "Reply with one complete HTML file that loads nothing from elsewhere."
        )
        reply = await ask([said("user", prompt)], max_tokens=8192)
        return reply.text

    def judge(self, played: Mapping[int, str]) -> dict[int, ItemVerdict]:
        from unmask.measure.quality.visit import inspect

        pages = {item: page for item, answer in played.items() if (page := page_in(answer))}
        faults = dict(zip(pages, inspect(self._chromium, list(pages.values()), self._gesture), strict=True))
        return {item: verdict(faults.get(item, ["the answer holds no page"])) for item in played}


def page_in(answer: str) -> str | None:
    """From the surest sign of a page's start, since the prose before it may name a tag, to the closing fence."""
    for sign in (r"(?<=^```html\n)", r"<!doctype html|<html\b", r"<(?:[a-z]+|h\d)[ >]"):
        if start := re.search(sign, answer, re.IGNORECASE | re.MULTILINE):
            return re.split(r"^```[ \t]*$", answer[start.start() :], flags=re.MULTILINE)[0]
    return None
