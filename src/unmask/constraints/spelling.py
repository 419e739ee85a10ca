"""The grammar of text that holds control tokens, which stand in it as their marks."""

import re
from collections.abc import Mapping

from unmask.constraints.lark import Rules, literal

ANY_TEXT = "/(?s:.*)/"
SOME_TEXT = "/(?s:.+)/"


class Speller:
    def __init__(self, rules: Rules, marks: Mapping[int, str]) -> None:
        self._rules = rules
        self.grammars = {mark: f"<[{token}]>" for token, mark in marks.items()}

    def spelt(self, text: str) -> str:
        parts = filter(None, re.split("([\ud800-\udfff])", text))
        return " ".join(self.grammars.get(part) or literal(part) for part in parts)

    def text_until(self, end: str, terminal: str = ANY_TEXT) -> str:
        """A text that the terminal matches, and `end` where it first appears."""
        if end[0] in self.grammars:
            return f"{self._rules.terminal(terminal)} {self.spelt(end)}"
        if terminal == ANY_TEXT:
            return self._rules.rule(f"{ANY_TEXT} {literal(end)}", "[lazy]")
        return self._rules.terminal(f"(({terminal}) {literal(end)}) & ~({ANY_TEXT} {literal(end)} {SOME_TEXT})")
