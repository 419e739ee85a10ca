"""Reads tool calls out of an answer while it is written."""

import json
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from unmask.text.nesting import scan
from unmask.text.stream import start_of_partial


class Keyed(NamedTuple):
    """Arguments written one by one rather than as a JSON object: plain text between quotes, other values as JSON."""

    before_key: str
    after_key: str
    quote: str
    after_value: str
    joiner: str
    end: str


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as: opening, name, between, arguments, then `separator` and another name, or closing.

    A control token stands in these strings as its mark: a lone surrogate, which no decoded text can hold.
    """

    trigger: str  # the start of `opening`; prose ends where it appears
    opening: str
    between: str
    separator: str
    closing: str
    most: int  # calls in one answer
    keyed: Keyed | None = None
    marks: Mapping[int, str] = field(default_factory=dict)
    quoted: Collection[tuple[str, str]] = ()  # the keyed arguments that are plain text, by function and key
    triggers: tuple[str, ...] = ()  # in place of `trigger`, where that alone could be prose: each starts with `opening`


class CallPiece(NamedTuple):
    call: int
    id: str
    name: str
    arguments: str  # always of JSON


class CallParser:
    """Relies on the grammar to have kept the calls well formed."""

    def __init__(self, form: CallFormat) -> None:
        self._form = form
        self.marks = form.marks
        self._held = ""
        self._index = -1
        self._lead: str | None = None  # what comes before the next name
        self._name: str | None = None  # set while its arguments are read
        self._nesting = ""

    @property
    def calling(self) -> bool:
        return self._lead is not None

    def add(self, text: str) -> tuple[str, list[CallPiece]]:
        """The prose and the pieces of calls that are now certain."""
        self._held += text
        prose = "" if self.calling else self._take_prose()
        pieces = []
        while self.calling and (piece := self._take_name() if self._name is None else self._take_arguments()):
            pieces.append(piece)
        return prose, pieces

    def finish(self) -> str:
        return "" if self.calling else self._unmarked(self._held)

    def _take_prose(self) -> str:
        """White space is held back too, since that before a call belongs to the call."""
        text = self._held
        triggers = self._form.triggers or (self._form.trigger,)
        if found := [text.find(trigger) for trigger in triggers if trigger in text]:
            at = min(found)
            self._held = text[at:]
            self._lead = self._form.opening
            return self._unmarked(text[:at].rstrip())
        prose = text[: min(start_of_partial(text, trigger) for trigger in triggers)].rstrip()
        self._held = text[len(prose) :]
        return self._unmarked(prose)

    def _take_name(self) -> CallPiece | None:
        start = len(self._lead or "")
        between = self._form.between
        if (end := self._held.find(between + ("" if self._form.keyed else "{"), start + 1)) < 0:
            return None
        spelt = self._held[start:end]
        self._name = name = spelt if self._form.keyed else str(json.loads(f'"{spelt}"'))
        self._held = self._held[end + len(between) :]
        self._index += 1
        return CallPiece(self._index, f"call_{uuid.uuid4().hex[:24]}", name, "")

    def _take_arguments(self) -> CallPiece | None:
        if not (text := self._take_keyed(self._form.keyed) if self._form.keyed else self._take_json()):
            return None
        if not self._nesting:
            self._name = None
            self._lead = self._form.separator
        return CallPiece(self._index, "", "", text)

    def _take_json(self) -> str:
        self._nesting, end = scan(self._nesting, self._held)
        text = self._held[:end]
        self._held = self._held[end:] if end else ""
        return text

    def _take_keyed(self, keyed: Keyed) -> str:
        """The next whole argument, or the end of them."""
        first = not self._nesting
        if self._held.startswith(keyed.end):
            self._held = self._held.removeprefix(keyed.end)
            self._nesting = ""
            return "{}" if first else "}"
        text = self._held.removeprefix(keyed.joiner).removeprefix(keyed.before_key)
        key, _, text = text.partition(keyed.after_key)
        value: object
        if (self._name, key) in self._form.quoted:
            value, whole, rest = text.removeprefix(keyed.quote).partition(keyed.quote + keyed.after_value)
            spelt = json.dumps(value, ensure_ascii=False) if whole else ""
        else:
            spelt = _leading_json(text, keyed.after_value or (keyed.joiner, keyed.end))
            rest = text[len(spelt + keyed.after_value) :]
        if not spelt:
            return ""
        self._held = rest
        self._nesting = "}"
        return f"{'{' if first else ', '}{json.dumps(key)}: {spelt}"

    def _unmarked(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self.marks.values())))


def _leading_json(text: str, followers: str | tuple[str, ...]) -> str:
    """The value that the text begins with, once what follows shows that it is whole."""
    try:
        _, end = json.JSONDecoder(parse_int=str).raw_decode(text)
    except ValueError:
        return ""
    return text[:end] if text.startswith(followers, end) else ""
