"""The requests that write and repair a page. The playground reports problems in the same words.

A repair is always three messages, so the context never grows, and the first two are in the prefix cache.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from unmask.building.problems import Problem, described
from unmask.editing.merging import UnclearUpdateError, merge
from unmask.measure.quality.pages import page_in

_OPENING = "```html\n"
_DOCTYPE = "<!DOCTYPE html>"
_END = "</html>"
_WRITE = (
    "Reply with one complete HTML file that loads nothing from elsewhere: a little CSS in <style>, "
    "and all the JavaScript that makes it work in <script>."
)
_ANEW = "Keep it as short and simple as you can."
_DIAGNOSE = "Say in one sentence what causes them."
_PATCH = "Then write only the function that must change, corrected, in one ```js block."
_REWRITE = "Then write the whole corrected page in one ```html block, and change nothing else."
_PATCH_TOKENS = 512
_CODE = re.compile(r"(?ms)^```\w+\n(.*?)(?:^```|\Z)")
_DOCUMENT = re.compile(r"<!doctype html|<html\b|<body\b", re.IGNORECASE)


class Said(NamedTuple):
    text: str
    is_whole: bool  # no limit cut it short


class AskModel(Protocol):
    def __call__(self, messages: Sequence[Mapping[str, str]], **settings: Any) -> Said: ...


class Author:
    def __init__(self, ask: AskModel, task: str) -> None:
        self._ask = ask
        self._task = {"role": "user", "content": f"{task}\n{_WRITE}"}

    def write(self, start: str = _DOCTYPE) -> Said:
        """The answer is begun for the model, which then spends no tokens on an introduction."""
        return self._write(self._task, start)

    def write_anew(self) -> Said:
        """Asked in the same words, a greedy or seeded model would write the same page."""
        return self._write(self._task | {"content": f"{self._task['content']} {_ANEW}"}, _DOCTYPE)

    def patch(self, page: str, problems: Sequence[Problem]) -> str | None:
        """Has only the faulty code written again, and merges it in as apply does. None if that changes nothing."""
        said = self._ask(self._reporting(page, problems, _PATCH), stop=["\n```\n"], max_tokens=_PATCH_TOKENS)
        code = _CODE.search(said.text)
        if not said.is_whole or not code or _DOCUMENT.search(code[1]):
            return None
        try:
            merged = merge(page, code[1])
        except UnclearUpdateError:
            return None
        return None if merged.doubts or merged.text == page else merged.text

    def rewrite(self, page: str, problems: Sequence[Problem]) -> str | None:
        """The old page is the prediction, so the lines that stay cost few passes. None if no new page comes of it."""
        said = self._ask(self._reporting(page, problems, _REWRITE), stop=[f"{_END}\n```"], prediction=_fenced(page))
        blocks = [code for code in _CODE.findall(said.text) if _DOCUMENT.search(code)]
        rewritten = _closed(blocks[-1], is_whole=True) if blocks and said.is_whole else page
        return None if rewritten == page else rewritten

    def _write(self, task: Mapping[str, str], start: str) -> Said:
        begun = {"role": "assistant", "content": _OPENING + start}
        rest = self._ask([task, begun], continue_final_message=True, stop=[f"{_END}\n```"])
        return Said(_closed(page_in(_OPENING + start + rest.text) or "", rest.is_whole), rest.is_whole)

    def _reporting(self, page: str, problems: Sequence[Problem], closing: str) -> list[dict[str, str]]:
        listed = "".join(f"- {problem}\n" for problem in described(problems, page))
        return [
            self._task,
            {"role": "assistant", "content": _fenced(page)},
            {"role": "user", "content": f"I ran the page, and it has these problems:\n{listed}{_DIAGNOSE} {closing}"},
        ]


def _fenced(page: str) -> str:
    return f"{_OPENING}{page}```"


def _closed(page: str, is_whole: bool) -> str:
    """Puts back the last tag, at which the answer was stopped."""
    if not is_whole:
        return page
    return page.rstrip() + "\n" if page.rstrip().endswith(_END) else f"{page.rstrip()}\n{_END}\n"
