"""Parsing, tokenising, compiling and merging: off the event loop, and never in the way of a smaller request."""

import asyncio
import contextlib
import gc
import math
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from unmask import system
from unmask.cancellation import run_cancellable

Result = TypeVar("Result")

_SMALL_BYTES = 32 << 10
_SWITCH_INTERVAL_S = 0.0005
_UNWINDING_S = 1  # for a request's cancelled tasks to let go of what they hold

# By the most bytes of a body. Work takes many times a body's size in memory, so the largest go one at a time.
_POOLS = {
    _SMALL_BYTES: ThreadPoolExecutor(4, "unmask-small"),
    512 << 10: ThreadPoolExecutor(2, "unmask-medium"),
    math.inf: ThreadPoolExecutor(1, "unmask-large"),
}


def tune_process() -> None:
    """For a process that only serves, once its model is loaded."""
    # The engine asks for the GIL dozens of times in a pass, and beside a busy thread it waits this long each time.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()  # so that a collection does not go through all that has been loaded
    system.keep_little_freed_memory()


async def prepare(request: Request, work: Callable[[], Result]) -> Result:
    """Runs `work` on a thread. If the client hangs up first, it is dropped, and ClientDisconnect is raised."""
    size = len(await request.body())
    return await unless_hung_up(request.receive, off_loop(work, size))


async def off_loop(work: Callable[[], Result], size: int) -> Result:
    """For a body of `size` bytes. Once this is cancelled, work never starts, or ends at its next `check_cancelled`."""
    cancelled = threading.Event()
    try:
        return await asyncio.get_running_loop().run_in_executor(_pool_for(size), run_cancellable, work, cancelled)
    finally:
        cancelled.set()


@contextlib.contextmanager
def returning_memory(size: int) -> Iterator[None]:
    """Around a request with a body of `size` bytes. The allocator would keep a large one's memory for good."""
    try:
        yield
    finally:
        if size > _SMALL_BYTES:
            asyncio.get_running_loop().call_later(_UNWINDING_S, _pool_for(size).submit, _return_memory)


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


def _return_memory() -> None:
    gc.collect()  # a compiled schema is held in cycles
    system.release_freed_memory()


def _pool_for(size: int) -> ThreadPoolExecutor:
    return next(pool for max_size, pool in _POOLS.items() if size <= max_size)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
