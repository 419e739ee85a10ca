"""Ways to be sure that a value fails a schema, which is what `not`, `if` and `oneOf` turn on."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from unmask.constraints.schemas.document import TYPES, Document, listed
from unmask.request import Json

_MAX_DEPTH = 8  # giving up is sound: it only finds fewer ways
_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_SIZES = {"Length": "string", "Items": "array"}


def failures(document: Document, schema: Any, depth: int = 0) -> Iterator[Json]:
    """Schemas whose values all fail `schema`. Together they need not cover every value that does."""
    if depth > _MAX_DEPTH:
        return
    read = document.read(schema, depth)
    if "$ref" in read:  # older drafts ignore what stands beside it
        yield from failures(document, document.resolve(read["$ref"]), depth + 1)
        return
    if others := [name for name in TYPES if name not in _widened(_types(read))]:
        yield {"type": others}
    if (values := _values(read)) is not None:
        if len(flags := {value for value in values if isinstance(value, bool)}) == 1:
            yield {"const": not flags.pop()}
        if texts := {value for value in values if isinstance(value, str)}:
            yield {"type": "string", "pattern": f"^(?:{_none_of(texts)})$"}
    for key, opposite in _BOUNDS.items():
        if key in read:
            yield {"type": "number", opposite: read[key]}
    for size, kind in _SIZES.items():
        if read.get(f"min{size}", 0) > 0:
            yield {"type": kind, f"max{size}": read[f"min{size}"] - 1}
        if f"max{size}" in read:
            yield {"type": kind, f"min{size}": read[f"max{size}"] + 1}
    for name in read.get("required", []):
        yield {"type": "object", "properties": {name: False}}
    for name, own in read.get("properties", {}).items():
        if ways := list(failures(document, own, depth + 1)):
            yield {"type": "object", "required": [name], "properties": {name: {"anyOf": ways}}}
    for part in read.get("allOf", []):
        yield from failures(document, part, depth + 1)
    for key in ("anyOf", "oneOf"):
        if key in read and all(each := [list(failures(document, part, depth + 1)) for part in read[key]]):
            yield {"allOf": [{"anyOf": ways} for ways in each]}
    if "not" in read:
        yield {"allOf": [read["not"]]}


def disjoint(document: Document, one: Any, other: Any, within: Json, depth: int = 0) -> bool:
    """True if it is plain that no value of the type of `within` satisfies both."""
    if depth > _MAX_DEPTH:
        return False
    ones, others = (list(document.parts(schema, ("allOf",), depth)) for schema in (one, other))
    parts: list[Json] = [*ones, *others, {key: within[key] for key in ("type", "required") if key in within}]
    types = set(TYPES).intersection(*(_widened(_types(part)) for part in parts))
    enums = [values for part in parts if (values := _values(part)) is not None]
    if not types or (enums and not any(all(value in values for values in enums) for value in enums[0])):
        return True
    for own, rival in ((ones, other), (others, one)):
        for branches in (part[key] for part in own for key in ("anyOf", "oneOf") if key in part):
            if all(disjoint(document, branch, rival, within, depth + 1) for branch in branches):
                return True
    if types != {"object"}:
        return False
    for name in {name for part in parts for name in part.get("required", [])}:
        mine, theirs = ({"allOf": [_for_property(part, name) for part in side]} for side in (ones, others))
        if disjoint(document, mine, theirs, {}, depth + 1):
            return True
    return False


def _for_property(schema: Json, name: str) -> Any:
    otherwise = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, otherwise)


def _values(schema: Json) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _types(schema: Json) -> set[str]:
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    values = _values(schema)
    return set(
        listed(schema.get("type", list(TYPES))) if values is None else (kinds.get(type(v), "number") for v in values)
    )


def _widened(types: set[str]) -> set[str]:
    """1.0 is an integer and a number, so the two are never told apart."""
    return types | {"integer", "number"} if types & {"integer", "number"} else types


def _none_of(texts: Collection[str]) -> str:
    """A regex for strings other than these: each proper prefix of one, alone or followed by a wrong character."""
    following: dict[str, set[str]] = {}
    for text in texts:
        for length in range(min(len(text), 64) + 1):
            following.setdefault(text[:length], set()).update(text[length : length + 1])
    ways = [_spelt(prefix) for prefix in following if prefix not in texts]
    for prefix, right in following.items():
        wrong = f"[^{_spelt(''.join(sorted(right)))}]" if right else r"[\s\S]"
        ways.append(rf"{_spelt(prefix)}{wrong}[\s\S]*")
    return "|".join(ways)


def _spelt(text: str) -> str:
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)
