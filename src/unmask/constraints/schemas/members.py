"""The order of an object's members: required ones as the schema lists them, optional ones at any point, once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from unmask.constraints.lark import Rules

_BITS = 64  # of the one parameter that llguidance gives a rule


class Member(NamedTuple):
    name: str
    written: str  # the grammar of its name and value
    required: bool


@dataclass
class Members:
    """A parametric rule remembers what has been written: a bit for each optional member, and a count of the rest."""

    listed: Sequence[Member]
    repeatable: Sequence[str] = ()  # the grammars of members that the schema does not name
    least: int = 0
    most: int | None = None
    needs: Mapping[str, Sequence[str]] = field(default_factory=dict)  # as in `dependentRequired`

    def __post_init__(self) -> None:
        self._required = [member for member in self.listed if member.required]
        optional = [member for member in self.listed if not member.required]
        self._width = min(len(optional), _BITS - len(self._required).bit_length())
        self._once = optional[: self._width]
        self._untracked = [member.written for member in optional[self._width :]]
        self._counter = f"[{self._width}:{_BITS}]"
        self._countable = bool(self._once) and not self.repeatable and not self._untracked

    @property
    def exact(self) -> bool:
        counted = self._countable or (self.least <= max(1, len(self._required)) and self.most is None)
        return counted and not self._untracked and not any(self.needs.values())

    def grammar(self, rules: Rules, separator: str, end: str) -> str:
        """Up to and including `end`."""
        free = [*self.repeatable, *self._untracked]
        empty = "" if self._required or self.least else f" | {end}"
        if not self.listed:
            any_free = rules.rule(" | ".join(free)) if free else None
            return rules.rule(f"{any_free} ({separator} {any_free})* {end}{empty}") if any_free else end
        if len(self.listed) == len(self._required) and not free:
            return rules.rule(f" {separator} ".join(member.written for member in self._required) + f" {end}")

        member = rules.new_name()
        rest = rules.new_name()
        room = self._room()
        ways = [
            f"{own.written} {rest}::incr({self._counter}) %if eq({self._counter}, {index})"
            for index, own in enumerate(self._required)
        ]
        ways += [
            f"{own.written} {rest}::set_bit({bit}) %if {_all([f'bit_clear({bit})', *room])}"
            for bit, own in enumerate(self._once)
        ]
        ways += [f"{rules.rule(' | '.join(free))} {rest}::_"] if free else []
        rules.define(f"{member}::_", " | ".join(ways))
        rules.define(f"{rest}::_", f"{separator} {member}::_ %if {self._more(bool(free))} | {end} %if {self._done()}")
        return rules.rule(f"{member}::0x0{empty}")

    def _room(self) -> list[str]:
        """The conditions for one more optional member."""
        if not self._countable:
            return []
        spare = self._width if self.most is None else min(self._width, self.most - len(self._required))
        return [f"bit_count_lt([0:{self._width}], {spare})"]

    def _more(self, free: bool) -> str:
        """A separator must not lead to a dead end."""
        if free:
            return "true"
        [room] = self._room()
        return f"or({room}, lt({self._counter}, {len(self._required)}))" if self._required else room

    def _done(self) -> str:
        conditions = [f"eq({self._counter}, {len(self._required)})"] if self._required else []
        if self._countable and self.least > len(self._required):
            conditions.append(f"bit_count_ge([0:{self._width}], {self.least - len(self._required)})")
        if self.most is None:  # else there might be no room for what is needed
            bits = {member.name: bit for bit, member in enumerate(self._once)}
            for name, bit in bits.items():
                needed = [
                    f"bit_set({bits[other]})" for other in dict.fromkeys(self.needs.get(name, ())) if other in bits
                ]
                conditions += [f"or(bit_clear({bit}), {_all(needed)})"] if needed else []
        return _all(conditions)


def _all(conditions: Sequence[str]) -> str:
    """Balanced, since llguidance limits how deep a condition nests."""
    if len(conditions) < 2:
        return conditions[0] if conditions else "true"
    half = len(conditions) // 2
    return f"and({_all(conditions[:half])}, {_all(conditions[half:])})"
