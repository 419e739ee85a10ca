"""What every protocol's replies have in common."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from unmask.frontend.deltas import Delta
from unmask.reply import Reply
from unmask.request import Json

JSON_LINES = "application/x-ndjson"


class Framing(NamedTuple):
    """A stream's media type, and what it carries when there is nothing to say."""

    media_type: str
    keep_alive: str
    no_news: str


EVENTS = Framing("text/event-stream", ": keep-alive\n\n", ":\n\n")


class ReplyWriter(Protocol):
    """Writes one request's answers in one protocol's shape."""

    id: str
    streams: bool

    def whole(self, replies: Sequence[Reply]) -> Json: ...

    def events(self, news: Mapping[int, Sequence[Delta]], replies: Sequence[Reply]) -> str:
        """The events for each answer's news. There are `replies` once all have ended, and then the stream closes."""

    def failure(self, error: Json) -> str:
        """The event that ends a stream whose status has already been sent."""


def event(data: Json) -> str:
    """Responses and Messages name each event after its `type`. Chat's chunks have none."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


def line(data: Json) -> str:
    return f"{json.dumps(data, separators=(',', ':'))}\n"
