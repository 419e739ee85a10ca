"""An answer in the making, for Python programs: with `for`, or with `async for`."""

import asyncio
import contextlib
import dataclasses
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Self

from unmask.frontend.choices import Choices
from unmask.frontend.deltas import chunks_of
from unmask.frontend.interface import Prepared
from unmask.frontend.runtime import Runtime
from unmask.reply import Chunk, Reply


class Stream(Iterator[Chunk], AsyncIterator[Chunk]):
    """Yields text as it settles. Closing it, or dropping it, cancels the request."""

    def __init__(self, runtime: Runtime, prepared: Prepared, n: int = 1, response_format: object = None) -> None:
        self._response_class = response_format if isinstance(response_format, type) else None
        self._runtime: Runtime | None = runtime  # the engine lives until the answer has ended
        self._news = _News()
        self._choices = Choices([prepared] * n, self._news.notify)
        self._unread: deque[Chunk] = deque()
        weakref.finalize(self, self._choices.cancel)

    def __next__(self) -> Chunk:
        while not self._unread:
            if self._choices.replies:
                raise StopIteration
            self._news.event.wait()
            self._read()
        return self._unread.popleft()

    async def __anext__(self) -> Chunk:
        while not self._unread:
            if self._choices.replies:
                raise StopAsyncIteration
            await self._news.arrival()
            self._read()
        return self._unread.popleft()

    def reply(self) -> Reply:
        """Waits for the end, and returns the whole reply."""
        with self:
            deque(self, maxlen=0)
        return self._whole()

    async def areply(self) -> Reply:
        """`reply`, for a task. Cancelling the task cancels the request."""
        with self:
            async for _ in self:
                pass
        return self._whole()

    def close(self) -> None:
        self._choices.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _whole(self) -> Reply:
        first, *others = (
            dataclasses.replace(own, response_class=self._response_class) for own in self._choices.replies
        )
        return dataclasses.replace(first, others=others) if others else first

    def _read(self) -> None:
        self._news.event.clear()
        try:
            news = self._choices.drain()
        except BaseException:
            self._news.event.set()  # asking again must raise again, not wait
            raise
        if self._choices.replies:
            self._runtime = None
        self._unread += (chunk for index, deltas in news.items() for chunk in chunks_of(deltas, index))


class _News:
    """The engine's thread announces it, to a thread or to a task. It holds no stream, so a dropped one is freed."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self._waiting: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None

    def notify(self, _: bool) -> None:
        self.event.set()
        if waiting := self._waiting:
            loop, arrived = waiting
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

    async def arrival(self) -> None:
        arrived = asyncio.Event()
        self._waiting = (asyncio.get_running_loop(), arrived)
        if not self.event.is_set():
            await arrived.wait()
