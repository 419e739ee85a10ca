"""Carries one answer from the engine's thread to an HTTP client, and a hang-up the other way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from starlette.requests import Request

from unmask.reply import Reply
from unmask.runtime import Runtime
from unmask.server import faults
from unmask.server.wire import Body, CompletionBody, Envelope, event

_KEEP_ALIVE_S = 10


class Exchange:
    def __init__(self, runtime: Runtime, request: Request, body: Body, prompt: Sequence[int]) -> None:
        self._loop = asyncio.get_running_loop()
        self._streaming = body.stream
        self._news = asyncio.Event()
        self._generation = runtime.start(prompt, body, self._wake, continues=isinstance(body, CompletionBody))
        self._watcher = asyncio.create_task(self._cancel_on_hang_up(request))

    async def reply(self) -> Reply:
        with contextlib.closing(self):
            while True:
                await self._news.wait()
                self._news.clear()
                if reply := self._generation.drain()[1]:
                    return reply

    async def events(self, envelope: Envelope) -> AsyncIterator[str]:
        with contextlib.closing(self):
            while True:
                try:
                    async with asyncio.timeout(_KEEP_ALIVE_S):
                        await self._news.wait()
                    self._news.clear()
                    chunk, reply = self._generation.drain()
                except TimeoutError:
                    yield ": keep-alive\n\n"
                    continue
                except Exception as error:  # the status has been sent, so the failure becomes an event
                    yield event(faults.describe(error)[1])
                    return
                yield "".join(map(event, envelope.chunks(chunk, reply))) + ("data: [DONE]\n\n" if reply else "")
                if reply:
                    return

    def close(self) -> None:
        self._watcher.cancel()
        self._generation.cancel()

    def _wake(self, ended: bool) -> None:
        # Waking the event loop takes a core from the pass that is about to start, so do it only with cause.
        if ended or self._streaming:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    async def _cancel_on_hang_up(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._generation.cancel()
