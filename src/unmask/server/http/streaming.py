"""Carries answers from the engine's thread to an HTTP client, and a hang-up the other way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from unmask.frontend.choices import Choices
from unmask.frontend.interface import Prepared
from unmask.reply import Frame
from unmask.server.http import errors, keep_alive
from unmask.server.http.request_log import report_of
from unmask.server.protocols.wire import Framing, ReplyWriter

_FRAME_GAP_S = 0.02  # no screen shows more, and each frame holds the whole text


async def respond(request: Request, writer: ReplyWriter, prepared: Sequence[Prepared], framing: Framing) -> Response:
    """Begins an answer for each entry, and sends them whole or as a stream."""
    relay = _Relay(request, writer, prepared)
    headers = {"x-request-id": writer.id}
    if writer.streams:
        headers["cache-control"] = "no-cache"
        return StreamingResponse(relay.events(framing), headers=headers, media_type=framing.media_type)
    return await keep_alive.json_when_ready(relay.whole(), headers)


class _Relay:
    def __init__(self, request: Request, writer: ReplyWriter, prepared: Sequence[Prepared]) -> None:
        self._loop = asyncio.get_running_loop()
        self._writer = writer
        self._path = request.scope["path"]
        self._report = report_of(request.scope)
        self._news = asyncio.Event()
        self._choices = Choices(prepared, self._notify)
        self._watcher = asyncio.create_task(self._cancel_on_hang_up(request))

    async def whole(self) -> object:
        with contextlib.closing(self):
            while not self._choices.replies:
                await self._news.wait()
                self._news.clear()
                self._choices.drain()
            return self._writer.whole(self._choices.replies)

    async def events(self, framing: Framing) -> AsyncIterator[str]:
        with contextlib.closing(self):
            while not self._choices.replies:
                try:
                    async with asyncio.timeout(keep_alive.KEEP_ALIVE_S):
                        await self._news.wait()
                    self._news.clear()
                    news = self._choices.drain()
                    events = self._writer.events(news, self._choices.replies)
                except TimeoutError:
                    yield framing.keep_alive
                    continue
                except Exception as error:  # the status has been sent, so the failure becomes an event
                    self._report.failure, body = errors.describe(error, self._path)
                    yield self._writer.failure(body)
                    return
                # News that shows nothing still keeps the timeout above from ever passing.
                yield events or framing.no_news
                if any(isinstance(deltas[-1], Frame) for deltas in news.values()):
                    await asyncio.sleep(_FRAME_GAP_S)

    def close(self) -> None:
        self._watcher.cancel()
        self._choices.cancel()
        self._report.note(self._choices.replies)

    def _notify(self, ended: bool) -> None:
        # Waking the event loop takes a core from the pass that is about to start, so do it only with cause.
        if ended or self._writer.streams:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    async def _cancel_on_hang_up(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._choices.cancel()
