"""Sorts an answer's tokens into prose and tool calls."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from unmask.text.stream import Detokeniser, StopFilter
from unmask.text.tool_calls import CallParser, CallPiece

Written = tuple[str, Sequence[CallPiece]]


class TextFilter(Protocol):
    """Rewrites prose on its way out. A shallow copy of one must be independent of it."""

    stopped: bool

    def add(self, text: str) -> str: ...

    def finish(self, whole: bool) -> str:
        """What is left. `whole` is false if the text was cut short."""


@dataclass
class WithoutStump:
    """Drops the start of the text, which the prompt had already."""

    length: int
    stopped = False

    def add(self, text: str) -> str:
        fresh = text[self.length :]
        self.length = max(0, self.length - len(text))
        return fresh

    def finish(self, whole: bool) -> str:
        return ""


class Transcript:
    """Stop strings apply to the prose alone: a call is never cut short by one."""

    def __init__(
        self,
        detokeniser: Detokeniser,
        stops: StopFilter,
        stop_tokens: Mapping[int, str | None],
        calls: CallParser | None,
        text_filter: TextFilter | None,
    ) -> None:
        """Each of the `stop_tokens` comes with the stop string that spells it, if one does."""
        self._detokeniser = detokeniser
        self._stops = stops
        self._stop_tokens = stop_tokens
        self._calls = calls
        self._filter = text_filter
        self._stopped_by: int | None = None

    @property
    def stopped(self) -> bool:
        return self._stops.stopped or self._stopped_by is not None or bool(self._filter and self._filter.stopped)

    @property
    def stop_sequence(self) -> str | None:
        return self._stops.found if self._stopped_by is None else self._stop_tokens[self._stopped_by]

    @property
    def in_prose(self) -> bool:
        return not self.stopped and not (self._calls and self._calls.calling)

    def add(self, token: int) -> Written:
        if token in self._stop_tokens and self.in_prose:
            written = self._sort(self._detokeniser.finish())
            self._stopped_by = token
            return written
        if self._calls and (mark := self._calls.marks.get(token)):
            return self._sort(self._detokeniser.finish() + mark)
        return self._sort(self._detokeniser.add(token))

    def finish(self, whole: bool) -> Written:
        """What was held back in case more would follow."""
        prose, pieces = ("", ()) if self.stopped else self._sort(self._detokeniser.finish())
        for last in (self._calls and self._calls.finish(), self._filter and self._filter.finish(whole or self.stopped)):
            if last and not self._stops.stopped:
                prose += self._stops.add(last)
        return prose + self._stops.finish(), pieces

    def fork(self) -> "Transcript":
        """A copy, for trying out a draft."""
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(part) for name, part in vars(self).items()})
        return twin

    def _sort(self, text: str) -> Written:
        prose, pieces = self._calls.add(text) if self._calls else (text, [])
        prose = self._stops.add(self._filter.add(prose) if self._filter else prose)
        return prose, () if self.stopped else pieces
