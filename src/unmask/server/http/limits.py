"""Bounds what the server holds for its clients: how many requests, how many bytes, and for how long."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request

from unmask.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20  # the bodies of all the requests in hand
MAX_WAITING_ANSWERS = 1024


class Limits:
    def __init__(self, max_requests: int, timeout_s: float) -> None:
        self._max_requests = max_requests
        self._timeout_s = timeout_s
        self._sizes: dict[int, int] = {}  # of the body of each request in hand

    @contextlib.asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """The whole body. The request has its place for as long as the block lasts."""
        _check_size(int(request.headers.get("content-length", 0)))
        if len(self._sizes) >= self._max_requests:
            raise _busy(f"{self._max_requests} requests")
        self._sizes[id(request)] = 0
        try:
            yield await self._read(request)
        finally:
            del self._sizes[id(request)]

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout_s):
                async for piece in request.stream():
                    body += piece
                    _check_size(len(body))
                    self._sizes[id(request)] = len(body)
                    if sum(self._sizes.values()) > MAX_HELD_BYTES:
                        raise _busy(f"{MAX_HELD_BYTES >> 20} MB of requests")
        except TimeoutError:
            message = f"The request's body did not arrive within {self._timeout_s:g} s; send it again."
            raise RequestError(message, code="request_timeout") from None
        return bytes(body)


def check_answers(count: int, waiting: int) -> None:
    """A request for many answers takes one place, but each of them holds a copy of its prompt."""
    if count > 1 and waiting + count > MAX_WAITING_ANSWERS:
        raise _busy(f"{waiting} answers")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(
            f"The request is larger than {MAX_BODY_BYTES >> 20} MB; shorten it.", code="request_too_large"
        )


def _busy(load: str) -> RequestError:
    return RequestError(f"The server has {load} in hand already; try again shortly.", code="rate_limit_reached")
