"""Reads tool calls out of an answer while it is written."""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from unmask.text.arguments import FENCE, ArgumentReader, FencedReader, JsonReader, TaggedReader
from unmask.text.stream import start_of_partial

Arguments = Literal["json", "fenced", "tagged"]  # see `text/arguments.py`

ID_MARK = "\udffe"  # where a call's id may stand
ID_PATTERN = "[A-Za-z0-9]{9}"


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
    arguments: Arguments = "json"
    fence: str = FENCE
    # Mistral's history gives each call an id, between these. Its models may write one or not, and it is not passed on.
    before_id: str = ""
    after_id: str = ""
    marks: Mapping[int, str] = field(default_factory=dict)
    types: Mapping[str, Mapping[str | None, Collection[str]]] = field(default_factory=dict)  # of tagged arguments
    triggers: tuple[str, ...] = ()  # in place of `trigger`, where that alone could be prose: each starts with `opening`

    @property
    def quotes_names(self) -> bool:
        return self.opening.endswith('"')

    @property
    def trigger_token(self) -> int | None:
        return next((token for token, mark in self.marks.items() if mark == self.trigger), None)

    def spelt(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False)[1:-1] if self.quotes_names else name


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
        self._reader: ArgumentReader | None = None  # set while a call's arguments are read

    @property
    def calling(self) -> bool:
        return self._lead is not None

    def add(self, text: str) -> tuple[str, list[CallPiece]]:
        """The prose and the pieces of calls that are now certain."""
        self._held += text
        prose = "" if self.calling else self._take_prose()
        pieces = []
        while self.calling and (piece := self._take_arguments() if self._reader else self._take_name()):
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
        form = self._form
        brace = "" if form.arguments == "tagged" else r"(?=\{)"
        found = re.match(f"{self._pattern(self._lead or '')}(.+?){self._pattern(form.between)}{brace}", self._held)
        if not found:
            return None
        name = str(json.loads(f'"{found[1]}"')) if form.quotes_names else found[1]
        readers: dict[Arguments, ArgumentReader] = {
            "json": JsonReader(),
            "fenced": FencedReader(form.fence),
            "tagged": TaggedReader(form.types.get(name, {})),
        }
        self._reader = readers[form.arguments]
        self._held = self._held[found.end() :]
        self._lead = form.separator
        self._index += 1
        return CallPiece(self._index, f"call_{uuid.uuid4().hex[:24]}", name, "")

    def _take_arguments(self) -> CallPiece | None:
        arguments = []
        while self._reader and self._held:
            text, self._held, self._reader = self._reader.read(self._held)
            if not text:
                break
            arguments.append(text)
        return CallPiece(self._index, "", "", "".join(arguments)) if arguments else None

    def _pattern(self, part: str) -> str:
        identifier = re.escape(self._form.before_id) + ID_PATTERN + re.escape(self._form.after_id)
        return re.escape(part).replace(ID_MARK, f"(?:{identifier})?")

    def _unmarked(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self.marks.values())))
