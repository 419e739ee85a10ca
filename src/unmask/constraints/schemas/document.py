"""A user's schema: its shape checked, and its references resolved without leaving it."""

import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from unmask.request import Json

Schema = Json | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
MAX_NESTING = 48

_SCHEMA, _NUMBER = (dict, bool), (int, float)
_SHAPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames", "contains"), _SCHEMA),
    **dict.fromkeys(("not", "if", "then", "else", "unevaluatedProperties", "unevaluatedItems"), _SCHEMA),
    **dict.fromkeys(("properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"), dict),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "enum", "required"), list),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER),
    **{f"{end}{what}": int for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")},
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"), str),
    "type": (str, list),
    "items": (*_SCHEMA, list),
    "uniqueItems": bool,
    "const": object,
}


class Unenforceable(Exception):
    """Its text completes the sentence "The schema ..."."""


class TooComplex(Unenforceable):
    """Not the fault of one branch, so dropping that is no way out."""


class Document:
    def __init__(self, root: Json, deadline: float) -> None:
        self.root = root
        self._deadline = deadline
        self._base = next((root[key] for key in ("$id", "id") if isinstance(root.get(key), str)), "").partition("#")[0]
        self._named = {name: node for node in _objects(root) for name in self._names(node)}

    def read(self, schema: Any, depth: int) -> Json:
        """The keywords that constrain, without the annotations. `false` is an empty enum."""
        self.check_time()
        if depth > MAX_NESTING:
            raise TooComplex(f"is nested more than {MAX_NESTING} deep")
        if isinstance(schema, bool):
            return {} if schema else {"enum": []}
        if not isinstance(schema, dict):
            raise TooComplex(f"has {schema!r:.40} where a schema belongs")
        read = {key: value for key, value in schema.items() if key in _SHAPES}
        for key, value in read.items():
            names = value if key in ("type", "required") and isinstance(value, list) else []
            if not isinstance(value, _SHAPES[key]) or not all(isinstance(name, str) for name in names):
                raise TooComplex(f"has a malformed {key}")
        if unknown := [name for name in listed(read.get("type", [])) if name not in TYPES]:
            raise TooComplex(f"has the unknown type {unknown[0]:.40}")
        for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(read.get(flag), bool) and read.pop(flag) and bound in read:  # as draft 4 writes it
                read[flag] = read.pop(bound)
        return read

    def resolve(self, reference: str) -> Any:
        address, _, fragment = self._absolute(reference).partition("#")
        if fragment and not fragment.startswith("/"):
            address, fragment = f"{address}#{fragment}", ""
        node: Any = self.root if address == self._base else self._named.get(address)
        for step in unquote(fragment).split("/")[1:]:
            steps = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
            node = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
        if node is None:
            raise TooComplex(f"has a $ref to {reference:.100}, which is not inside it, and nothing is fetched")
        return node

    def parts(self, schema: Any, keywords: tuple[str, ...], depth: int) -> Iterator[Json]:
        """The schema, and those that apply to the same value through `$ref` and `keywords`."""
        yield (read := self.read(schema, depth))
        inner = [part for key in keywords for part in listed(read.get(key, []))]
        for part in inner + ([self.resolve(read["$ref"])] if "$ref" in read else []):
            yield from self.parts(part, keywords, depth + 1)

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise TooComplex("would take too long to compile")

    def _names(self, node: Json) -> list[str]:
        names = [self._absolute(node[key]).removesuffix("#") for key in ("$id", "id") if isinstance(node.get(key), str)]
        return [*names, f"{self._base}#{node['$anchor']}"] if "$anchor" in node else names

    def _absolute(self, reference: str) -> str:
        try:
            return self._base + reference if reference.startswith("#") else urljoin(self._base, reference)
        except ValueError:
            return reference


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _objects(root: Json) -> Iterator[Json]:
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
