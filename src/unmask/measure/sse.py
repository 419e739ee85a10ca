"""Reads a stream of server-sent events, wherever the network cuts it."""

import codecs
import json
from collections.abc import Iterable, Iterator
from typing import Any

from unmask.errors import UnmaskError

Json = dict[str, Any]

MAX_EVENT_BYTES = 16 << 20


class StreamError(UnmaskError):
    """The stream is malformed, or carries the server's own report of a failure."""


class EventReader:
    """Takes bytes as they arrive and gives the JSON objects that they complete. `done` once `[DONE]` has come."""

    def __init__(self) -> None:
        self.done = False
        self._line = bytearray()
        self._data: list[bytes] = []
        self._bytes = 0
        self._name = b""
        self._after_return = False

    def feed(self, piece: bytes) -> Iterator[Json]:
        # The line feed of a CRLF may arrive in the piece after its carriage return.
        text = piece.removeprefix(b"\n") if self._after_return else piece
        self._after_return = piece.endswith(b"\r") if piece else self._after_return
        for part in text.splitlines(keepends=True):
            if self.done:
                return
            self._line += part
            self._bytes += len(part)
            if self._bytes > MAX_EVENT_BYTES:
                raise StreamError(f"An event of the stream is larger than {MAX_EVENT_BYTES >> 20} MB; check the URL.")
            if part.endswith((b"\r", b"\n")):
                event = self._take(bytes(self._line).removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n"))
                self._line.clear()
                if event is not None:
                    yield event

    def _take(self, line: bytes) -> Json | None:
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data.append(value)
        elif field == b"event":
            self._name = value.strip()
        if line:
            return None
        data = b"\n".join(self._data).strip()
        name = self._name
        self._data = []
        self._name = b""
        self._bytes = 0
        self.done = data == b"[DONE]"
        if self.done or not data or name not in (b"", b"message", b"error"):
            return None
        event = _object(data)
        if name == b"error" or (event and event.get("error")):
            raise StreamError(f"The server failed in mid-stream: {error_message(data)}")
        if event is None:
            raise StreamError(f"The stream holds {data[:60]!r}, which is not a JSON object; check the URL.")
        return event


def events(pieces: Iterable[bytes]) -> Iterator[Json]:
    """A whole stream's objects, as in `events(response.iter_bytes())`."""
    reader = EventReader()
    for piece in pieces:
        yield from reader.feed(piece)
        if reader.done:
            return


def error_message(body: bytes) -> str:
    """What a server says went wrong, as one short printable line."""
    said: Any = _object(body) or body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(said, dict):
            said = said.get(key) or said
    return " ".join("".join(c if c.isprintable() else " " for c in str(said)[:300]).split())


def _object(data: bytes) -> Json | None:
    try:
        parsed = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
