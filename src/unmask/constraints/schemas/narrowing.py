"""Walks a schema, and replaces each keyword that a grammar cannot express by something at least as strict."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from unmask.constraints.schemas.document import Document, Schema, TooComplex, Unenforceable, listed
from unmask.constraints.schemas.negation import disjoint, failures
from unmask.errors import RequestError
from unmask.request import Json

MAX_SCHEMA_CHARACTERS = 256 << 10
_MAX_SECONDS = 1.0  # of this thread's processor time

_KEPT = ("type", "const", "required", "minLength", "maxLength", "minItems", "maxItems", "multipleOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = 2**53 - 1
_IN_PLACE = ("allOf", "anyOf", "oneOf", "if", "then", "else")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_LOGIC = ("not", "if", *_DEPENDENCIES)
_ABOUT_OBJECTS = ("properties", "required", "patternProperties", "additionalProperties", "propertyNames", *_LOGIC)
_FORMATS = {
    **{name: name for name in ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")},
    **dict.fromkeys(("uri", "uri-reference", "iri", "iri-reference", "url"), "uri"),
    "idn-email": "email",
    "idn-hostname": "hostname",
}
_BEYOND_REGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9bBk])")


def enforceable(schemas: Iterable[Json], param: str) -> Iterator[tuple[Json, str | None]]:
    """Each schema for llguidance, and a warning if it allows less than the original. They share the limits."""
    deadline, size = time.thread_time() + _MAX_SECONDS, 0
    for schema in schemas:
        try:
            if (size := size + len(json.dumps(schema))) > MAX_SCHEMA_CHARACTERS:
                raise TooComplex(f"is larger than {MAX_SCHEMA_CHARACTERS >> 10} kB")
            narrowing = _Narrowing(Document(schema, deadline))
            yield narrowing.whole(), " ".join(narrowing.notes) or None
        except (Unenforceable, RecursionError) as error:
            reason = error if isinstance(error, Unenforceable) else "is nested too deeply"
            raise RequestError(f"The schema in {param} {reason}; change it.", param) from None


class _Narrowing:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._names: dict[tuple[int, bool], str] = {}
        self._definitions: dict[str, Schema] = {}
        self._unwalked: list[tuple[str, Any, bool]] = []
        self._promises: list[tuple[str, Json]] = []  # a keyword, and what must still be possible despite it
        self.notes: dict[str, None] = {}

    def whole(self) -> Json:
        root = self._walk(self._document.root, True, 0)
        while self._unwalked:
            name, schema, close = self._unwalked.pop()
            self._definitions[name] = self._walk(schema, close, 0)
        for keyword, schema in self._promises:
            if not self._possible(schema):
                raise Unenforceable(f"uses {keyword} in a way that cannot be enforced without losing a property")
        return {"allOf": [root], "$defs": self._definitions}

    def _walk(self, schema: Any, close: bool, depth: int) -> Schema:
        """With `close`, an object that lists properties and has no rule for others gets no others."""
        read = self._document.read(schema, depth)
        if read.get("enum") == []:
            return False
        if beyond := read.keys() & {"$dynamicRef", "$recursiveRef", "maxContains", "unevaluatedItems"}:
            raise Unenforceable(f"uses {min(beyond)}, which cannot be enforced")
        joined = sum(len(read[key]) if key == "allOf" else 1 for key in ("$ref", *_IN_PLACE) if key in read)
        hands_down = (
            close and joined == 1 and not any(key in read for key in (*_ABOUT_OBJECTS, "unevaluatedProperties"))
        )

        narrowed = {key: read[key] for key in (*_KEPT, "enum") if key in read}
        narrowed |= self._scalars(read) | self._array(read, depth + 1)
        narrowed |= self._object(read, close and not hands_down, depth + 1)
        parts = [self._walk(part, hands_down, depth + 1) for part in read.get("allOf", [])]
        if "$ref" in read:
            parts.append(self._reference(read["$ref"], hands_down))
        if "anyOf" in read:
            parts.append(self._any_of(read["anyOf"], hands_down, depth + 1))
        for keyword, ways in self._alternatives(read):
            parts.append(self._any_of(ways, hands_down and keyword is None, depth + 1))
            if keyword:
                self._note(f"{keyword} is narrowed to the cases that a grammar can tell apart.")
                kept = [name for name, own in read.get("properties", {}).items() if own is not False]
                needs = [[], *([name] for name in kept if keyword != "not")]
                self._promises += [(keyword, {"allOf": [narrowed, {"required": need}]}) for need in needs]
        if parts:
            narrowed["allOf"] = parts
        return narrowed

    def _reference(self, reference: str, close: bool) -> Json:
        target = self._document.resolve(reference)
        if (key := (id(target), close)) not in self._names:
            self._names[key] = f"d{len(self._names)}"
            self._unwalked.append((self._names[key], target, close))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _any_of(self, branches: list[Any], close: bool, depth: int) -> Json:
        kept, fault = [], None
        for branch in branches:
            try:
                kept.append(self._walk(branch, close, depth))
            except Unenforceable as error:
                if isinstance(error, TooComplex) or "properties" in json.dumps(branch):
                    raise
                self._note(f"An alternative that {error} is left out.")
                fault = error
        if fault and all(branch == {"type": "null"} for branch in kept):
            raise fault
        return {"anyOf": kept or [False]}

    def _alternatives(self, read: Json) -> Iterator[tuple[str | None, list[Any]]]:
        """Each logical keyword as ways of which one must hold. The keyword is None where nothing is lost."""
        document = self._document

        def failing(schema: Any) -> Json:
            return {"anyOf": list(failures(document, schema))}

        if branches := read.get("oneOf"):
            rivals = [
                [other for j, other in enumerate(branches) if i != j and not disjoint(document, one, other, read)]
                for i, one in enumerate(branches)
            ]
            ways = [{"allOf": [one, *map(failing, own)]} for one, own in zip(branches, rivals, strict=True)]
            yield "oneOf" if any(rivals) else None, ways
        if "not" in read:
            yield "not", [failing(read["not"])]
        if "if" in read and ("then" in read or "else" in read):
            then, otherwise = read.get("then", True), read.get("else", True)
            yield "if", [{"allOf": [read["if"], then]}, {"allOf": [failing(read["if"]), otherwise]}]
        for keyword in _DEPENDENCIES:
            for name, needed in read.get(keyword, {}).items():
                yield (
                    None,
                    [{"properties": {name: False}}, {"required": needed} if isinstance(needed, list) else needed],
                )

    def _scalars(self, read: Json) -> Json:
        narrowed = {}
        for key in (key for key in _BOUNDS if key in read):
            narrowed[key] = max(-_LARGEST_BOUND, read[key]) if "inimum" in key else min(_LARGEST_BOUND, read[key])
        if "pattern" in read:
            narrowed["pattern"] = _regular(read["pattern"], "pattern")
        if (name := read.get("format")) in _FORMATS:
            narrowed["format"] = _FORMATS[name]
        elif name and "string" in listed(read.get("type", "string")):
            self._note(f"The format {name:.40} is unknown, and not enforced.")
        return narrowed

    def _array(self, read: Json, depth: int) -> Json:
        first, rest = read.get("prefixItems", []), read.get("items", True)
        if isinstance(rest, list):  # as drafts before 2020 write it
            first, rest = rest, read.get("additionalItems", True)
        narrowed: Json = {}
        least = read.get("minItems", 0)
        if "contains" in read and (count := read.get("minContains", 1)) > 0:
            if count > 64:
                raise Unenforceable("uses a minContains over 64, which cannot be enforced")
            padded = [*first, *[rest] * (count - len(first))]
            first = [{"allOf": [item, read["contains"]]} for item in padded[:count]] + padded[count:]
            narrowed["minItems"] = least = max(least, count)
            self._note("contains is narrowed to the array's first items.")
        if read.get("uniqueItems") and read.get("maxItems", 2) > 1:
            if least > 1:
                raise Unenforceable("uses uniqueItems on two or more items, which cannot be enforced")
            narrowed["maxItems"] = 1
            self._note("uniqueItems is narrowed to at most one item.")
        if first:
            narrowed["prefixItems"] = [self._walk(item, True, depth) for item in first]
        if rest is not True:
            narrowed["items"] = self._walk(rest, True, depth)
        return narrowed

    def _object(self, read: Json, close: bool, depth: int) -> Json:
        properties, patterns = dict(read.get("properties", {})), read.get("patternProperties", {})
        others = read.get("additionalProperties")
        if "unevaluatedProperties" in read and others is None:
            parts = list(self._document.parts(read, ("allOf",), depth))
            if any(key in part for part in parts for key in ("anyOf", "oneOf", "if", "dependentSchemas")):
                raise Unenforceable("uses unevaluatedProperties beside alternatives, which cannot be enforced")
            properties = {name: True for part in parts for name in part.get("properties", {})} | properties
            others = read["unevaluatedProperties"]
        elif close and others in (None, True, {}):
            properties, others = self._closed(read, depth)
        if "propertyNames" in read:
            properties, patterns, others = self._named(read["propertyNames"], properties, patterns, others, depth)

        # What an open object's properties hold may be described again in a sibling, so that stays open too.
        inner = close and not any(key in read for key in ("$ref", *_IN_PLACE))
        narrowed: Json = {}
        if properties:
            narrowed["properties"] = {name: self._walk(own, inner, depth) for name, own in properties.items()}
        if patterns:
            walked = {
                _regular(key, "patternProperties"): self._walk(own, inner, depth) for key, own in patterns.items()
            }
            narrowed["patternProperties"] = walked
        if others is not None:
            narrowed["additionalProperties"] = self._walk(others, inner, depth)
        return narrowed | self._counted(read, list(properties), fixed=others is False and not patterns)

    def _closed(self, read: Json, depth: int) -> tuple[Json, bool | None]:
        """The properties with those of the in-place parts, and False for the others if none of them wants any."""
        parts = list(self._document.parts(read, _IN_PLACE, depth))
        own = read.get("properties", {})
        wants_others = ("patternProperties", "propertyNames", "dependentSchemas", "enum", "const")
        for part in parts:
            dependencies = [*part.get("dependencies", {}).values(), *part.get("dependentRequired", {}).values()]
            plain = all(
                isinstance(needed, list) and all(name in list(own) for name in needed) for needed in dependencies
            )
            if (
                part.get("additionalProperties", False) not in (False, True, {})
                or any(key in part for key in wants_others)
                or not plain
            ):
                return own, None
        declared = {name: True for part in parts for name in part.get("properties", {})}
        required = {name: True for part in parts for name in part.get("required", [])}
        if len(declared) < max(1, read.get("minProperties", 0)):
            return own, None
        return {name: own.get(name, True) for name in declared | required}, False

    def _named(self, rule: Any, properties: Json, patterns: Json, others: Any, depth: int) -> tuple[Json, Json, Any]:
        """Turns `propertyNames` into a pattern for the undeclared properties."""
        parts = list(self._document.parts(rule, (), depth))
        names = {key: value for part in parts for key, value in part.items() if key not in ("type", "$ref")}
        if patterns or sum(map(bool, (part.keys() - {"type", "$ref"} for part in parts))) > 1:
            raise Unenforceable("uses propertyNames with other rules for names, which cannot be enforced")
        walked = self._walk(names, False, depth)
        self._promises += [("propertyNames", {"allOf": [{"const": name}, walked]}) for name in properties]
        value = True if others is None else others
        if others is False or not names:
            return properties, {}, others
        if names.keys() == {"enum"}:
            return (
                properties | {n: value for n in names["enum"] if isinstance(n, str) and n not in properties},
                {},
                False,
            )
        if names.keys() <= {"minLength", "maxLength"}:
            names = {"pattern": f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"}
        if names.keys() == {"pattern"} and not properties:
            return {}, {names["pattern"]: value}, False
        if not properties:
            raise Unenforceable("uses propertyNames with more than a pattern, lengths or an enum")
        self._note("propertyNames is narrowed to the declared properties.")
        return properties, {}, False

    def _counted(self, read: Json, names: list[str], fixed: bool) -> Json:
        """A grammar cannot keep undeclared names from repeating, so only declared ones count for a minimum above 1."""
        required, least = list(dict.fromkeys(read.get("required", []))), read.get("minProperties", 0)
        narrowed: Json = {}
        if "maxProperties" in read and not (fixed and len(names) <= read["maxProperties"]):
            narrowed["maxProperties"] = read["maxProperties"]
        optional = [name for name in names if name not in required]
        if least <= len(required):
            return narrowed
        if least == 1 and (fixed or not optional):
            return narrowed | {"minProperties": 1}
        if least > len(required) + len(optional):
            raise Unenforceable("uses a minProperties above its declared properties, which cannot be enforced")
        self._note("minProperties is narrowed to requiring the first declared properties.")
        return narrowed | {"required": (required + optional)[:least]}

    def _possible(self, schema: Json) -> bool:
        from llguidance import LLMatcher

        self._document.check_time()
        return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema | {"$defs": self._definitions}))

    def _note(self, note: str) -> None:
        self.notes[note] = None


def _regular(pattern: str, keyword: str) -> str:
    if _BEYOND_REGULAR.search(pattern):
        raise Unenforceable(f"has a look-around or back-reference in {keyword}, which cannot be enforced")
    return pattern
