"""Parsing, tokenising, compiling and merging: off the event loop, and never in the way of a smaller request."""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from unmask.cancellation import run_cancellable

Result = TypeVar("Result")

# By the most bytes of a body. Work takes many times a body's size in memory, so the largest go one at a time.
_POOLS = {
    32 << 10: ThreadPoolExecutor(4, "unmask-small"),
    512 << 10: ThreadPoolExecutor(2, "unmask-medium"),
    math.inf: ThreadPoolExecutor(1, "unmask-large"),
}


async def prepare(request: Request, work: Callable[[], Result]) -> Result:
    """Runs `work` on a thread. If the client hangs up first, it is dropped, and ClientDisconnect is raised."""
    size = len(await request.body())
    return await unless_hung_up(request.receive, off_loop(work, size))


async def off_loop(work: Callable[[], Result], size: int) -> Result:
    """For a body of `size` bytes. Once this is cancelled, work never starts, or ends at its next `check_cancelled`."""
    pool = next(pool for max_size, pool in _POOLS.items() if size <= max_size)
    cancelled = threading.Event()
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, run_cancellable, work, cancelled)
    finally:
        cancelled.set()


async def unless_hung_up(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """For a request whose body has been read. A hang-up cancels `work`, and raises ClientDisconnect."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(_hang_up(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
        del working  # it holds any error, whose traceback holds this frame: a cycle that would keep the body alive


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
