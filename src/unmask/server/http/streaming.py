"""Carries answers from the engine's thread to an HTTP client, and a hang-up the other way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from unmask.frontend.choices import Choices
from unmask.reply import Start
from unmask.server.http import errors, keep_alive
from unmask.server.http.request_log import report_of
from unmask.server.protocols.wire import Envelope, event

_FRAME_GAP_S = 0.02  # no screen shows more, and each frame holds the whole text


async def respond(request: Request, envelope: Envelope, *starts: Start) -> Response:
    """Begins `n` answers for each start, and sends them whole or as a stream."""
    exchange, headers = Exchange(request, envelope, starts), {"x-request-id": envelope.id}
    if envelope.body.stream:
        headers["cache-control"] = "no-cache"
        return StreamingResponse(exchange.events(), headers=headers, media_type="text/event-stream")
    return await keep_alive.json_when_ready(exchange.whole(), headers)


class Exchange:
    def __init__(self, request: Request, envelope: Envelope, starts: Sequence[Start]) -> None:
        self._loop = asyncio.get_running_loop()
        self._envelope = envelope
        self._report = report_of(request.scope)
        self._news = asyncio.Event()
        self._choices = Choices([start for start in starts for _ in range(envelope.body.n)], self._wake)
        self._watcher = asyncio.create_task(self._cancel_on_hang_up(request))

    async def whole(self) -> object:
        with contextlib.closing(self):
            while not self._choices.replies:
                await self._news.wait()
                self._news.clear()
                self._choices.drain()
            return self._envelope.whole(self._choices.replies)

    async def events(self) -> AsyncIterator[str]:
        envelope = self._envelope
        with contextlib.closing(self):
            while not self._choices.replies:
                try:
                    async with asyncio.timeout(keep_alive.KEEP_ALIVE_S):
                        await self._news.wait()
                    self._news.clear()
                    events = [own for chunk, reply in self._choices.drain() for own in envelope.chunks(chunk, reply)]
                except TimeoutError:
                    yield ": keep-alive\n\n"
                    continue
                except Exception as error:  # the status has been sent, so the failure becomes an event
                    self._report.failure, fault = errors.describe(error)
                    yield event(fault)
                    return
                if self._choices.replies:
                    yield "".join(map(event, envelope.closed(events, self._choices.replies))) + "data: [DONE]\n\n"
                else:
                    # Reasoning can be long and shows nothing, yet it keeps the timeout above from ever passing.
                    yield "".join(map(event, events)) or ":\n\n"
                    if envelope.body.diffusing:
                        await asyncio.sleep(_FRAME_GAP_S)

    def close(self) -> None:
        self._watcher.cancel()
        self._choices.cancel()
        self._report.note(self._choices.replies)

    def _wake(self, ended: bool) -> None:
        # Waking the event loop takes a core from the pass that is about to start, so do it only with cause.
        if ended or self._envelope.body.stream:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    async def _cancel_on_hang_up(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._choices.cancel()
