"""Writes a schema's grammar. JSON comes with one fixed spacing: a model has no white space to wander in, and the
grammar can write the punctuation for it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from unmask.constraints.lark import Rules, literal
from unmask.constraints.schemas.branches import Branch, Brancher
from unmask.constraints.schemas.document import Document, Schema
from unmask.constraints.schemas.limits import SchemaBudget, SchemaError
from unmask.constraints.schemas.members import Member, Members
from unmask.constraints.schemas.notation import Notation
from unmask.constraints.schemas.validation import Checker
from unmask.request import Json

_MAX_DEPTH = 64  # of values within values, which llguidance compiles on its stack. Deeper ones are only validated
_MAX_COUNTED_ITEMS = 1 << 16
_MAX_COMPARED = 32  # the branches of a oneOf that are compared pair by pair

_ONLY_VALIDATED = {"not", "then", "else", "contains", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
_ABOUT_SCALARS = {"type", "const", "enum", "minLength", "maxLength", "pattern", "format", "multipleOf"}
_ABOUT_SCALARS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_STRING = {"type": "string"}
_ABOUT_EXTRAS = ("additionalProperties", "unevaluatedProperties")


class Demands(NamedTuple):
    """On one value."""

    schemas: Sequence[Schema]
    possible: Sequence[Schema] = ()


class SchemaCompiler:
    """Each method that returns a grammar returns None if no value can satisfy the schema."""

    def __init__(
        self, document: Document, rules: Rules, budget: SchemaBudget, notation: Notation | None = None
    ) -> None:
        self._document = document
        self._rules = rules
        self._budget = budget
        self._brancher = Brancher(document, budget)
        self._checker = Checker(document, budget)
        self.notation = notation or Notation(rules)
        self._written: dict[object, str | None] = {}
        self._depth = 0
        self._exact = True

    @property
    def exact(self) -> bool:
        """Whether what has been compiled allows only valid values."""
        return self._exact and self._brancher.exact and self.notation.scalars.exact

    def whole(self, *more: Schema) -> str:
        grammar = self.value(Demands([self._document.root, *more]))
        if grammar is None:
            raise SchemaError("allows no value: its keywords contradict each other")
        return grammar

    def branches(self, demands: Demands) -> list[Branch]:
        return self._brancher.branches(*demands)

    def value(self, demands: Demands) -> str | None:
        schemas = [self._followed(schema) for schema in demands.schemas if schema not in (True, {})]
        possible = [self._followed(schema) for schema in demands.possible] if schemas else []
        key = (frozenset(map(id, schemas)), frozenset(map(id, possible)))
        if key in self._written:
            return self._written[key]
        if schemas and self._depth >= _MAX_DEPTH:
            self._exact = False
            return self.value(Demands([]))

        name = self._rules.new_name()
        self._written[key] = name  # before its parts, which may lead back to it
        self._depth += 1
        branches = self.branches(Demands(schemas, possible))
        ways = dict.fromkeys(way for branch in branches for way in self._ways(branch) if way)
        self._depth -= 1
        if any(branch.all("oneOf") for branch in branches):
            self._exact &= self._exclude_each_other(branches)
        self._rules.define(name, " | ".join(ways) or '"null"')  # a part may have used the name already
        if not ways:
            self._exact &= not any(branch.all("$ref") or branch.all("properties") for branch in branches)
            self._written[key] = None
        return self._written[key]

    def properties(self, branch: Branch) -> dict[str, Demands]:
        """Those that are named anywhere, in the schema's order."""
        known = [*branch.parts, *branch.possible]
        names = [name for part in known for name in part.get("properties", ())]
        names += [name for part in known for name in part.get("required", ())]
        for needs in (part.get("dependentRequired", {}) for part in known):
            names += itertools.chain(needs, *needs.values())
        return {
            name: Demands(self._for_property(branch.parts, name), self._for_property(branch.possible, name))
            for name in dict.fromkeys(names)
        }

    def members(self, branch: Branch, listed: Sequence[Member], repeatable: Sequence[str] = ()) -> Members | None:
        """`listed` holds the properties that can have a value."""
        least = branch.least("minProperties")
        most = branch.most("maxProperties")
        required = sum(member.required for member in listed)
        if required < len(branch.required) or (most is not None and max(least, required) > most):
            return None
        if least > len(listed) and not repeatable:
            return None
        if most == required:
            return Members([member for member in listed if member.required])
        needs: dict[str, list[str]] = {}
        for name, needed in (pair for own in branch.all("dependentRequired") for pair in own.items()):
            needs.setdefault(name, []).extend(needed)
        members = Members(listed, repeatable, least, most, needs)
        self._exact &= members.exact
        return members

    def _ways(self, branch: Branch) -> Iterator[str | None]:
        self._budget.check_time()
        self._exact &= all(_ONLY_VALIDATED.isdisjoint(part) for part in branch.parts)
        if (values := self.values(branch)) is not None:
            yield self.notation.one_of(values) if values else None
            return
        types = branch.types
        if "null" in types:
            yield '"null"'
        if "boolean" in types:
            yield self._rules.terminal('"true" | "false"')
        if "integer" in types:
            yield self.notation.scalars.number(branch, whole="number" not in types)
        if "string" in types:
            yield self.notation.string(branch)
        if "array" in types:
            yield self._array(branch)
        if "object" in types:
            yield self._object(branch)

    def values(self, branch: Branch) -> list[Any] | None:
        """Those of its enum that the branch's other keywords allow."""
        if (values := branch.values) is None:
            return None
        self._exact &= not any(isinstance(value, dict | list) for value in values)
        for part in branch.parts:
            own = {key: part[key] for key in part.keys() & _ABOUT_SCALARS if part[key] is not branch.values}
            if own.keys() == {"type"} and "string" in branch.types and all(type(value) is str for value in values):
                continue  # the usual case, and enums can be long
            values = [value for value in values if self._checker.allows_scalar(own, value)] if own else values
        return values

    def _array(self, branch: Branch) -> str | None:
        least = branch.least("minItems")
        most = branch.most("maxItems")
        length = max((len(part.get("prefixItems", ())) for part in branch.parts), default=0)
        *first, rest = [self.value(_for_item(branch, index)) for index in range(length + 1)]
        if None in (*first, rest):
            reachable = [*first, rest].index(None)
            most = reachable if most is None else min(most, reachable)
        if least > (_MAX_COUNTED_ITEMS if most is None else min(most, _MAX_COUNTED_ITEMS)):
            return None
        if most == 0:
            return '"[" "]"'
        if most is not None and most > _MAX_COUNTED_ITEMS:
            self._exact = False
            most = None
        if any(branch.all("uniqueItems")) and most != 1:
            if not first and (distinct := self._distinct(branch, least, most)):
                return distinct
            self._exact = False
        if len(first) > _MAX_DEPTH:
            self._exact = False
            return self._array(Branch([], []))

        items = first[:most] or [rest]
        more = ""
        if most is None or most > len(items):
            count = f"{{{max(0, least - len(items))},{'' if most is None else most - len(items)}}}"
            more = f"({self.notation.comma} {rest}){'*' if count == '{0,}' else count}"
        for index in reversed(range(len(items))):
            item = self._rules.rule(f"{self.notation.comma if index else ''} {items[index]} {more}")
            more = item if index < least else f"{item}?"
        return f'"[" {more} "]"'

    def _distinct(self, branch: Branch, least: int, most: int | None) -> str | None:
        """Unique items from an enum are like optional members. None if the items are of any other kind."""
        enums = [self.values(own) for own in self.branches(_for_item(branch, 0))]
        if None in enums:
            return None
        spellings = dict.fromkeys(self.notation.value(value) for values in enums for value in values or ())
        if least > len(spellings):
            return None
        members = Members([Member(own, own, required=False) for own in spellings], (), least, most)
        self._exact &= members.exact
        return f'"[" {members.grammar(self._rules, self.notation.comma, literal("]"))}'

    def _object(self, branch: Branch) -> str | None:
        properties = self.properties(branch)
        required = branch.required
        listed = [
            Member(name, f"{self.notation.name(name)} {self.notation.colon} {value}", name in required)
            for name, demands in properties.items()
            if self._allows_name(branch, name) and (value := self.value(demands))
        ]
        extras = list(self._extras(branch, list(properties), too_few=len(listed) < branch.least("minProperties")))
        members = self.members(branch, self.notation.in_order(listed), extras)
        return f'"{{" {members.grammar(self._rules, self.notation.comma, literal("}"))}' if members else None

    def _extras(self, branch: Branch, named: Sequence[str], too_few: bool) -> Iterator[str]:
        """The members that the schema does not name."""
        known = [*branch.parts, *branch.possible]
        for part in known:
            for pattern, schema in part.get("patternProperties", {}).items():
                self._exact = False  # a name may match other patterns too, or be a named one
                certain = any(part is own for own in branch.parts)
                value = self.value(Demands([schema] if certain else [], _for_extras(known)))
                if value:
                    yield f"{self.notation.name_matching(pattern)} {self.notation.colon} {value}"
        if not too_few and not takes_extras(branch):
            return
        # A name that matches a pattern has been dealt with above, and any other falls to `additionalProperties`.
        value = self.value(Demands(branch.all("additionalProperties"), _for_extras(branch.possible)))
        if value and (name := self._extra_name(branch, named)):
            yield f"{name} {self.notation.colon} {value}"

    def _extra_name(self, branch: Branch, named: Sequence[str]) -> str | None:
        self._exact &= not named  # an escape can spell a listed name, whose value would then go unchecked
        if (rules := branch.all("propertyNames")) and self.notation.names_are_strings:
            return self.value(Demands([*rules, _STRING]))
        self._exact &= not rules
        return self.notation.name_other_than(named)

    def _allows_name(self, branch: Branch, name: str) -> bool:
        rules = branch.all("propertyNames")
        self._exact &= not rules
        return all(
            self._checker.allows_scalar({key: rule[key] for key in rule.keys() & _ABOUT_SCALARS}, name)
            for rule in rules
            if isinstance(rule, dict)
        )

    def _for_property(self, parts: Sequence[Json], name: str) -> list[Schema]:
        self._budget.check_time()
        schemas: list[Schema] = []
        for part in parts:
            own = [part["properties"][name]] if name in part.get("properties", ()) else []
            own += [
                s for pattern, s in part.get("patternProperties", {}).items() if self._checker.matches(pattern, name)
            ]
            schemas += own or _for_extras([part])
        return schemas

    def _exclude_each_other(self, branches: Sequence[Branch]) -> bool:
        """Whether it is plain that no value satisfies two of them, which makes a `oneOf` an `anyOf`."""
        if len(branches) > _MAX_COMPARED:
            return False
        tagged = [(branch.types, self._tags(branch)) for branch in branches]
        for (types, tags), (other_types, other_tags) in itertools.combinations(tagged, 2):
            shared = types & other_types
            told_apart = any(tags[name].isdisjoint(other_tags[name]) for name in tags.keys() & other_tags.keys())
            if shared and not (shared == {"object"} and told_apart):
                return False
        return True

    def _tags(self, branch: Branch) -> dict[str, set[str]]:
        """The required properties that hold one of a few strings."""
        tags = {}
        for name in branch.required:
            enums = [own.values or [None] for own in self.branches(Demands(self._for_property(branch.parts, name)))]
            if all(isinstance(value, str) for values in enums for value in values):
                tags[name] = {value for values in enums for value in values}
        return tags

    def _followed(self, schema: Schema) -> Schema:
        """So that all references to a schema share its rule."""
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            return self._document.definitions[schema["$ref"]]
        return schema


def takes_extras(branch: Branch) -> bool:
    """An object that lists properties and is silent on others gets no others: a model would only invent them."""
    if any(rule is False for rule in branch.all("additionalProperties")):
        return False
    known = [*branch.parts, *branch.possible]
    stated = [part[key] for part in known for key in _ABOUT_EXTRAS if key in part]
    if any(rule is not False for rule in stated) or branch.all("propertyNames"):
        return True
    lists = any(part.get("properties") or part.get("patternProperties") for part in branch.parts)
    return not lists and not branch.all("unevaluatedProperties")


def _for_extras(parts: Sequence[Json]) -> list[Schema]:
    return [part["additionalProperties"] for part in parts if "additionalProperties" in part]


def _for_item(branch: Branch, index: int) -> Demands:
    def schemas(parts: Sequence[Json]) -> list[Schema]:
        return [
            part["prefixItems"][index] if index < len(part.get("prefixItems", ())) else part.get("items", True)
            for part in parts
        ]

    sought = [part["contains"] for part in (*branch.parts, *branch.possible) if "contains" in part]
    return Demands(schemas(branch.parts), [*schemas(branch.possible), *sought])
