"""Reads a schema of any draft into the words of draft 2020-12, with its references resolved without leaving it."""

import math
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from unmask.constraints.schemas import patterns
from unmask.constraints.schemas.limits import MAX_NESTING, SchemaBudget, SchemaError
from unmask.request import Json

Schema = Json | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

# What tools that are described from a program's signatures say instead.
_TYPE_ALIASES = {"bool": "boolean", "int": "integer", "float": "number", "double": "number", "str": "string"}
_TYPE_ALIASES |= {"list": "array", "tuple": "array", "dict": "object"}

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_HOLD_ONE = {"additionalProperties", "unevaluatedProperties", "propertyNames", "items", "unevaluatedItems", "contains"}
_HOLD_ONE |= {"not", "if", "then", "else"}
_HOLD_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_NAMED = ("properties", "patternProperties", "dependentSchemas")
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]

_SINCE_2019 = {"dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems", "prefixItems"}
_SINCE_2019 |= {"minContains", "maxContains", "$dynamicRef", "$recursiveRef"}
_UNKNOWN_IN = {
    "draft-04": {*_SINCE_2019, "if", "then", "else", "const", "contains", "propertyNames"},
    "draft-06": {*_SINCE_2019, "if", "then", "else"},
    "draft-07": _SINCE_2019,
}


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_pattern(value: Any) -> bool:
    return isinstance(value, str) and patterns.compiled(value) is not None


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_HOLD_ONE, _is_schema),
    **dict.fromkeys(_HOLD_LIST, lambda value: isinstance(value, list) and bool(value)),
    **dict.fromkeys(_HOLD_NAMED, lambda value: isinstance(value, dict)),
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value >= 0 and value == int(value)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys((*_REFERENCES, "format"), _is_text),
    "type": lambda value: bool(value) and all(name in TYPES for name in listed(value)),
    "const": lambda value: True,
    "enum": lambda value: isinstance(value, list),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "pattern": _is_pattern,
    "uniqueItems": lambda value: isinstance(value, bool),
    "required": _are_names,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_are_names, value.values())),
}


class Document:
    """Holds only keywords that constrain, all well formed. Each `$ref` is a key of `definitions`."""

    def __init__(self, schema: Json, budget: SchemaBudget, *, lenient: bool = False) -> None:
        """With `lenient`, a keyword that cannot be understood demands nothing, instead of being refused."""
        budget.count_text(schema)
        self._budget = budget
        self._lenient = lenient
        self._draft = next((name for name in _UNKNOWN_IN if name in str(schema.get("$schema"))), "")
        self._bases: dict[int, str] = {}
        self._addressed = dict(self._addresses(schema))
        self._references: dict[int, str] = {}
        self._unread: list[tuple[str, Any]] = []
        self._sent = schema

        self.property_names: set[str] = set()
        self.with_patterns: list[Json] = []  # the schemas that have `patternProperties`
        self.definitions: dict[str, Schema] = {}
        root = self._reference_to(schema)
        while self._unread:
            reference, target = self._unread.pop()
            self.definitions[reference] = self._read(target, 0)
        self.root = self.definitions[root]

    def _read(self, schema: Any, depth: int) -> Schema:
        self._budget.check_time()
        if depth > MAX_NESTING:
            raise SchemaError(f"is nested more than {MAX_NESTING} deep")
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._complain(f"has {schema!r:.40} where a schema belongs")
            return True

        read: Json = {}
        for keyword, value in self._modernised(schema).items():
            if keyword not in _WELL_FORMED:
                continue
            if not _WELL_FORMED[keyword](value):
                self._complain(f"has a malformed {keyword}, {value!r:.60}")
            elif keyword in _REFERENCES:
                read |= self._resolved(value, self._bases[id(schema)])
            else:
                read[keyword] = self._read_value(keyword, value, depth + 1)

        self._budget.count_properties(len(read.get("properties", ())))
        self.property_names.update(read.get("properties", ()))
        if "patternProperties" in read:
            self.with_patterns.append(read)
        return read

    def _read_value(self, keyword: str, value: Any, depth: int) -> Any:
        if keyword == "patternProperties" and not all(map(_is_pattern, value)):
            self._complain("has a malformed pattern in patternProperties")
            return {"": True}
        if keyword in _HOLD_ONE:
            return self._read(value, depth)
        if keyword in _HOLD_LIST:
            return [self._read(inner, depth) for inner in value]
        if keyword in _HOLD_NAMED:
            return {name: self._read(inner, depth) for name, inner in value.items()}
        return int(value) if keyword in _COUNTS else value

    def _modernised(self, schema: Json) -> Json:
        if self._draft and "$ref" in schema:
            # These drafts ignore what stands beside it. Under an `if`, properties there demand nothing, yet are known.
            known = {"if": {"properties": schema["properties"]}} if "properties" in schema else {}
            return {"$ref": schema["$ref"], **known}
        modern = {key: value for key, value in schema.items() if key not in _UNKNOWN_IN.get(self._draft, ())}
        for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(modern.get(flag), bool) and modern.pop(flag) and bound in modern:
                modern[flag] = modern.pop(bound)
        if isinstance(modern.get("items"), list):
            modern["prefixItems"] = modern["items"]
            modern["items"] = modern.get("additionalItems", True)
        if modern.get("prefixItems") == []:
            del modern["prefixItems"]
        if isinstance(dependencies := modern.get("dependencies"), dict):
            for keyword, kind in (("dependentRequired", list), ("dependentSchemas", dict | bool)):
                older = {name: own for name, own in dependencies.items() if isinstance(own, kind)}
                if older and isinstance(newer := modern.get(keyword, {}), dict):
                    modern[keyword] = older | newer
        if self._lenient and "type" in modern:
            names = [str(name).lower() for name in listed(modern["type"])]
            modern["type"] = [_TYPE_ALIASES.get(name, name) for name in names]
        return modern

    def _resolved(self, reference: str, base: str) -> Json:
        address, _, fragment = _joined(base, reference).partition("#")
        if fragment and not fragment.startswith("/"):
            target = self._addressed.get(f"{address}#{fragment}")
        else:
            target = _pointed_at(self._addressed.get(address), fragment)
        if target is None and reference.startswith("#/"):  # generators give parts an id, and still mean the whole
            target = _pointed_at(self._sent, fragment)
        if target is None:
            self._complain(f"has a $ref to {reference:.100}, which is not inside it, and nothing is fetched")
            return {}
        return {"$ref": self._reference_to(target)}

    def _reference_to(self, target: Any) -> str:
        if id(target) not in self._references:
            self._references[id(target)] = f"#/$defs/{len(self._references)}"
            self._unread.append((self._references[id(target)], target))
        return self._references[id(target)]

    def _addresses(self, root: Json) -> Iterator[tuple[str, Json]]:
        """Also notes the address against which each object's references are resolved."""
        yield "", root
        pending: list[tuple[Any, str]] = [(root, "")]
        while pending:
            node, base = pending.pop()
            if isinstance(node, dict):
                self._budget.check_time()
                if isinstance(name := node.get("$id", node.get("id")), str):
                    address = _joined(base, name).removesuffix("#")
                    base = address.partition("#")[0]
                    if address:
                        yield address, node
                for key in node.keys() & {"$anchor", "$dynamicAnchor"}:
                    yield f"{base}#{node[key]}", node
                self._bases[id(node)] = base
            inside = node.values() if isinstance(node, dict) else node
            pending += [(inner, base) for inner in inside if isinstance(inner, dict | list)]

    def _complain(self, fault: str) -> None:
        if not self._lenient:
            raise SchemaError(fault)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _joined(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _pointed_at(node: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        try:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, ValueError, TypeError):
            return None
    return node
