"""Reads tool calls out of an answer while it is written."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from unmask.text.nesting import scan
from unmask.text.stream import start_of_partial


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as: opening, name, between, JSON arguments, then `separator` and another name, or closing.

    A control token stands in these strings as its mark: a lone surrogate, which no decoded text can hold.
    """

    trigger: str  # the start of `opening`; prose ends where it appears
    opening: str
    between: str
    separator: str
    closing: str
    most: int  # calls in one answer
    marks: Mapping[int, str] = field(default_factory=dict)


class CallPiece(NamedTuple):
    call: int
    id: str
    name: str
    arguments: str


class CallParser:
    """Relies on the grammar to have kept the calls well formed."""

    def __init__(self, form: CallFormat) -> None:
        self._form = form
        self.marks = form.marks
        self._held = ""
        self._index = -1
        self._lead: str | None = None  # what comes before the next name
        self._nesting: str | None = None  # set while arguments are read

    @property
    def calling(self) -> bool:
        return self._lead is not None

    def add(self, text: str) -> tuple[str, list[CallPiece]]:
        """The prose and the pieces of calls that are now certain."""
        self._held += text
        prose = "" if self.calling else self._take_prose()
        pieces = []
        while self.calling and (piece := self._take_name() if self._nesting is None else self._take_arguments()):
            pieces.append(piece)
        return prose, pieces

    def finish(self) -> str:
        return "" if self.calling else self._unmarked(self._held)

    def _take_prose(self) -> str:
        """White space is held back too, since that before a call belongs to the call."""
        text, trigger = self._held, self._form.trigger
        if (at := text.find(trigger)) >= 0:
            self._held, self._lead = text[at:], self._form.opening
            return self._unmarked(text[:at].rstrip())
        prose = text[: start_of_partial(text, trigger)].rstrip()
        self._held = text[len(prose) :]
        return self._unmarked(prose)

    def _take_name(self) -> CallPiece | None:
        start = len(self._lead or "")
        if (end := self._held.find(self._form.between + "{", start + 1)) < 0:
            return None
        name, self._held = self._held[start:end], self._held[end + len(self._form.between) :]
        self._index, self._nesting = self._index + 1, ""
        return CallPiece(self._index, f"call_{uuid.uuid4().hex[:24]}", name, "")

    def _take_arguments(self) -> CallPiece | None:
        if not (text := self._held):
            return None
        self._nesting, end = scan(self._nesting or "", text)
        self._held = text[end:] if end else ""
        if end:
            self._nesting, self._lead = None, self._form.separator
        return CallPiece(self._index, "", "", text[:end])

    def _unmarked(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self.marks.values())))
