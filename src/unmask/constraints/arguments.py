"""The grammars of arguments that are not written as JSON. `text/arguments.py` describes them, and reads them back."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from unmask.constraints.lark import Rules, literal
from unmask.constraints.schemas.branches import Branch
from unmask.constraints.schemas.compiler import Demands, SchemaCompiler, takes_extras
from unmask.constraints.schemas.members import Member
from unmask.constraints.schemas.notation import Notation
from unmask.constraints.schemas.unescaped import unescaped
from unmask.constraints.spelling import ANY_TEXT, Speller
from unmask.text.arguments import AFTER_KEY, AFTER_TAGS, AFTER_VALUE, BEFORE_KEY, PYTHON_WORDS

_BARE_NAME = r"[\w$@.-]+"
_TAG_NAME = r"/[^>\n]+/"
_WORDS = {"string", "boolean", "null"}  # types whose values a terminal can list, beside any text


class FencedNotation(Notation):
    comma = literal(",")
    colon = literal(":")
    names_are_strings = False

    def __init__(self, rules: Rules, speller: Speller, fence: str) -> None:
        super().__init__(rules)
        self._speller = speller
        self._fence = fence

    def value(self, value: Any) -> str:
        between = f" {self.comma} "
        match value:
            case str():
                return self._speller.spelt(self._fence + value + self._fence)
            case list():
                return f'"[" {between.join(map(self.value, value))} "]"'
            case dict():
                members = (f"{self.name(name)} {self.colon} {self.value(own)}" for name, own in value.items())
                return f'"{{" {between.join(members)} "}}"'
        return super().value(value)

    def one_of(self, values: Sequence[Any]) -> str:
        strings = " | ".join(literal(value) for value in values if isinstance(value, str))  # enums can be long
        others = [self.value(value) for value in values if not isinstance(value, str)]
        return self._rules.rule(" | ".join([self._fenced(strings), *others] if strings else others))

    def string(self, branch: Branch) -> str | None:
        terminal = unescaped(branch, self.scalars)
        return terminal and self._rules.rule(self._fenced(terminal))

    def name(self, name: str) -> str:
        return literal(name) if re.fullmatch(_BARE_NAME, name, re.ASCII) else self.value(name)

    def name_matching(self, pattern: str) -> str:
        return self._name_in(unescaped(Branch([{"pattern": pattern}], []), self.scalars) or ANY_TEXT)

    def name_other_than(self, names: Sequence[str]) -> str:
        return self._name_in(f"{ANY_TEXT} & ~({' | '.join(map(literal, names))})" if names else ANY_TEXT)

    def in_order(self, members: Sequence[Member]) -> Sequence[Member]:
        """Gemma's template sorts them, in the tools that it shows and in the calls that the model learnt from."""
        return sorted(members, key=lambda member: member.name.lower())

    def _name_in(self, terminal: str) -> str:
        return self._rules.rule(f"{self._rules.terminal(f'{terminal} & /{_BARE_NAME}/')} | {self._fenced(terminal)}")

    def _fenced(self, terminal: str) -> str:
        return f"{self._speller.spelt(self._fence)} {self._speller.text_until(self._fence, terminal)}"


class TaggedArguments:
    """Of one function. Values other than strings are JSON, and so the compiler's own work."""

    def __init__(self, rules: Rules, speller: Speller, compiler: SchemaCompiler) -> None:
        self._rules = rules
        self._speller = speller
        self._compiler = compiler
        self.types: dict[str | None, set[str]] = defaultdict(set)  # as `TaggedReader` takes them
        self.exact = True

    def grammar(self, demands: Demands) -> str:
        branches = [branch for branch in self._compiler.branches(demands) if "object" in branch.types]
        if len(branches) == 1 and not branches[0].values and (grammar := self._object(branches[0])):
            return grammar
        # The reader knows a key by its name alone, so the branches are merged.
        self.exact = False
        listed: dict[str, list[Demands]] = defaultdict(list)
        for branch in branches:
            for key, own in self._compiler.properties(branch).items():
                listed[key].append(own)
        members = [self._member(key, own) for key, own in listed.items()]
        if not listed or any(map(takes_extras, branches)):
            members.append(self._extra(list(listed), Demands([])))
        return f"({' | '.join(filter(None, members)) or literal('')})* {literal(AFTER_TAGS)}"

    def _object(self, branch: Branch) -> str | None:
        properties = self._compiler.properties(branch)
        written = {key: self._member(key, [demands]) for key, demands in properties.items()}
        listed = [Member(key, own, key in branch.required) for key, own in written.items() if own]
        patterned = bool(branch.all("patternProperties"))
        extra = None
        if patterned or takes_extras(branch) or len(listed) < branch.least("minProperties"):
            extra = self._extra(list(properties), Demands([] if patterned else branch.all("additionalProperties")))
        self.exact &= not patterned and not branch.all("propertyNames")
        members = self._compiler.members(branch, listed, [extra] if extra else [])
        return members.grammar(self._rules, "", literal(AFTER_TAGS)) if members else None

    def _member(self, key: str, alternatives: Sequence[Demands]) -> str | None:
        value = None if AFTER_KEY in key else self._value(key, alternatives)
        return value and f"{literal(BEFORE_KEY + key + AFTER_KEY)} {value}"

    def _extra(self, named: Sequence[str], demands: Demands) -> str | None:
        name = f"({_TAG_NAME} & ~({' | '.join(map(literal, named))}))" if named else _TAG_NAME
        value = self._value(None, [demands])
        return value and f"{self._rules.terminal(f'{literal(BEFORE_KEY)} {name} {literal(AFTER_KEY)}')} {value}"

    def _value(self, key: str | None, alternatives: Sequence[Demands]) -> str | None:
        """Up to and including its closing tag."""
        as_json = [grammar for own in alternatives if (grammar := self._compiler.value(own))]
        if not as_json:
            return None
        branches = [branch for own in alternatives for branch in self._compiler.branches(own)]
        self.types[key] = types = {name for branch in branches for name in self._types(branch)}
        words = [word for branch in branches for word in self._words(branch)]
        if "string" not in types:
            return f"({' | '.join([*as_json, *words])}) {literal(AFTER_VALUE)}"
        if types <= _WORDS:
            texts = [text for branch in branches for text in self._texts(branch)]
            return self._speller.text_until(AFTER_VALUE, " | ".join([*texts, *words]))
        # A lexer that may be within any text cannot also hold a value to its schema.
        self.exact &= all(schema in (True, {}) for own in alternatives for schema in own.schemas)
        return self._speller.text_until(AFTER_VALUE)

    def _types(self, branch: Branch) -> set[str]:
        values = self._compiler.values(branch)
        if values is None:
            return set(branch.types)
        names = {str: {"string"}, bool: {"boolean"}, type(None): {"null"}, list: {"array"}, dict: {"object"}}
        return {name for value in values for name in names.get(type(value), {"integer", "number"})}

    def _words(self, branch: Branch) -> Iterator[str]:
        values = self._compiler.values(branch)
        for python, word in PYTHON_WORDS.items():
            listed = values is None or any(value is json.loads(word) for value in values)
            if listed and ("null" if word == "null" else "boolean") in branch.types:
                yield from (literal(python), literal(word))

    def _texts(self, branch: Branch) -> Iterator[str]:
        if (values := self._compiler.values(branch)) is not None:
            yield from (literal(value) for value in values if isinstance(value, str))
        elif "string" in branch.types and (terminal := unescaped(branch, self._compiler.notation.scalars)):
            yield terminal
