"""How a schema's values are spelt. This notation is JSON, on one line."""

import json
from collections.abc import Sequence
from typing import Any

from unmask.constraints.lark import Rules, literal
from unmask.constraints.schemas.branches import Branch
from unmask.constraints.schemas.members import Member
from unmask.constraints.schemas.scalars import Scalars


class Notation:
    """Its methods return grammars."""

    comma = literal(", ")
    colon = literal(": ")
    names_are_strings = True

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.scalars = Scalars(rules)

    def value(self, value: Any) -> str:
        return literal(json.dumps(value, ensure_ascii=False))

    def one_of(self, values: Sequence[Any]) -> str:
        return self._rules.terminal(" | ".join(map(self.value, values)))

    def string(self, branch: Branch) -> str | None:
        return self.scalars.string(branch)

    def name(self, name: str) -> str:
        return self.value(name)

    def name_matching(self, pattern: str) -> str | None:
        return self.string(Branch([{"pattern": pattern}], []))

    def name_other_than(self, names: Sequence[str]) -> str:
        text = self.scalars.text()
        return self._rules.terminal(f"{text} & ~({' | '.join(map(self.value, names))})") if names else text

    def in_order(self, members: Sequence[Member]) -> Sequence[Member]:
        return members
