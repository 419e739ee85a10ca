"""The ways in which models write a call's arguments, each with a reader that turns them into JSON as they come.

A reader never changes, so a draft can try text out on it. It relies on the grammar to have kept the text well formed.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from unmask.text.nesting import scan
from unmask.text.stream import start_of_partial

FENCE = '<|"|>'
BEFORE_KEY = "<parameter="
AFTER_KEY = ">\n"
AFTER_VALUE = "\n</parameter>\n"
AFTER_TAGS = "</function>"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them, and so as models learn to

_BARE = re.compile(r"[^{}\[\],:]*")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class Read(NamedTuple):
    json: str
    rest: str  # of the text, which is not yet certain or lies past the arguments
    reader: "ArgumentReader | None"  # None once the arguments have ended


class ArgumentReader(Protocol):
    def read(self, text: str) -> Read:
        """Takes the next piece that is certain, if there is one."""


@dataclass(frozen=True)
class JsonReader:
    nesting: str = ""

    def read(self, text: str) -> Read:
        nesting, end = scan(self.nesting, text)
        return Read(text, "", JsonReader(nesting)) if end is None else Read(text[:end], text[end:], None)


@dataclass(frozen=True)
class FencedReader:
    """Gemma's: as JSON without spaces, but keys are bare, and a string stands unescaped between two fences."""

    fence: str
    depth: int = 0
    in_string: bool = False

    def read(self, text: str) -> Read:
        if self.in_string:
            inside, rest, closed = _up_to(text, self.fence)
            return Read(_escaped(inside) + '"' * closed, rest, replace(self, in_string=not closed))
        if text.startswith(self.fence):
            return Read('"', text.removeprefix(self.fence), replace(self, in_string=True))
        word = _BARE.findall(text)[0]
        if word == text:
            return Read("", text, self)
        rest = text[len(word) :]
        if word:
            return Read(f'"{_escaped(word)}"' if rest[0] == ":" else word, rest, self)
        depth = self.depth + (rest[0] in "{[") - (rest[0] in "}]")
        return Read(rest[0] + " " * (rest[0] in ",:"), rest[1:], replace(self, depth=depth) if depth else None)


@dataclass(frozen=True)
class TaggedReader:
    """Qwen's and Nemotron's: each argument between tags, a string as it is and any other value as JSON.

    So only the schema can tell the string "1" from the number.
    """

    types: Mapping[str | None, Collection[str]] = field(default_factory=dict)  # by key; under None, of other keys
    begun: bool = False
    key: str | None = None  # set while its value is read

    def read(self, text: str) -> Read:
        if self.key is None:
            return self._read_key(text)
        types = self._types_of(self.key)
        value, rest, whole = _up_to(text, AFTER_VALUE)
        following = replace(self, key=None) if whole else self
        if types == {"string"}:
            return Read(_escaped(value) + '"' * whole, rest, following)
        return Read(_as_json(value, types), rest, following) if whole else Read("", text, self)

    def _read_key(self, text: str) -> Read:
        if text.startswith(AFTER_TAGS):
            return Read("}" if self.begun else "{}", text.removeprefix(AFTER_TAGS), None)
        key, whole, rest = text.removeprefix(BEFORE_KEY).partition(AFTER_KEY)
        if not whole:
            return Read("", text, self)
        quote = '"' * (self._types_of(key) == {"string"})
        return Read(
            f'{", " if self.begun else "{"}"{_escaped(key)}": {quote}', rest, TaggedReader(self.types, True, key)
        )

    def _types_of(self, key: str) -> set[str]:
        return set(self.types.get(key, self.types.get(None, ())))


def _up_to(text: str, end: str) -> tuple[str, str, bool]:
    """What is certain to lie before `end`, what is left, and whether `end` was found."""
    before, found, after = text.partition(end)
    if found:
        return before, after, True
    safe = start_of_partial(text, end)
    return text[:safe], text[safe:], False


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_json(text: str, types: Collection[str]) -> str:
    """Text that spells a value of one of the types is that value. Any other is a string."""
    spelt = PYTHON_WORDS.get(text, text)
    if "string" not in types:
        return spelt
    try:
        value = json.loads(spelt, parse_constant=str)  # NaN is no JSON
        json.dumps(value, ensure_ascii=False).encode()  # nor is half a character
    except (ValueError, RecursionError):
        value = text
    return spelt if _TYPE_NAMES.get(type(value)) in types and text == text.strip() else f'"{_escaped(text)}"'
