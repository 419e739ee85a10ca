"""Lets long work on a thread notice that nobody waits for it any more."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Not an Exception, so that no handler on the way takes it for bad input."""


def run_cancellable(work: Callable[[], Result], cancelled: threading.Event) -> Result:
    """Once `cancelled` is set, the next `check_cancelled` within `work` ends it."""
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def check_cancelled() -> None:
    """Cheap enough for every round of a loop. Outside `run_cancellable` it does nothing."""
    cancelled = _cancelled.get()
    if cancelled and cancelled.is_set():
        raise Cancelled
