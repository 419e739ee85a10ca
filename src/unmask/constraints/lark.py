"""Writes grammars in llguidance's dialect of Lark."""

import json
import re

# llguidance follows one rule into the next on its stack, and a few thousand of them end the process.
MAX_RULE_DEPTH = 1000
_STRING_OR_RULE = re.compile(r'"(?:\\.|[^"\\])*"|\b(r[0-9]+)\b')


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Rules:
    """A grammar under construction. Equal bodies share one name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._uses: dict[str, list[str]] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, kind: str = "r") -> str:
        """For a rule that is used before it is defined."""
        self._count += 1
        return f"{kind}{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")
        self._uses[re.split(r"\W", head)[0]] = _rules_in(body)

    def rule(self, body: str, options: str = "") -> str:
        return self._shared("r", body, options)

    def has_rule(self, body: str) -> bool:
        return ("r", body) in self._names

    def terminal(self, body: str) -> str:
        """The lexer matches it whole, which is far quicker than a rule."""
        return self._shared("T", body, "")

    def source(self, start: str) -> str:
        if self._depth(start) > MAX_RULE_DEPTH:
            raise RecursionError
        return "\n".join([f"start: {start}", *self._lines])

    def _depth(self, start: str) -> int:
        """How far down a reader goes who follows each rule at its first use."""
        seen = set()
        path = [iter(_rules_in(start))]
        deepest = 1
        while path:
            name = next(path[-1], None)
            if name is None:
                path.pop()
            elif name not in seen:
                seen.add(name)
                path.append(iter(self._uses[name]))
                deepest = max(deepest, len(path))
        return deepest

    def _shared(self, kind: str, body: str, options: str) -> str:
        key = (kind + options, body)
        if key not in self._names:
            self._names[key] = self.new_name(kind)
            self.define(self._names[key] + options, body)
        return self._names[key]


def _rules_in(body: str) -> list[str]:
    return [name for name in _STRING_OR_RULE.findall(body) if name]
