"""The two states of a request, as the server, the Python API and the terminal see it."""

from collections.abc import Callable
from typing import Protocol

from unmask.frontend.deltas import Delta

# Called from any thread when there is something to drain, with whether a generation has ended.
Notify = Callable[[bool], None]


class Running(Protocol):
    """An answer in the making, with one reader. Neither call blocks."""

    def drain(self) -> list[Delta]:
        """What is new since the last call. Raises the request's error."""

    def cancel(self) -> None: ...


class Prepared(Protocol):
    """A request that has passed its checks. All that can be refused, or takes time, has been done."""

    def start(self, notify: Notify) -> Running:
        """Each call begins one more answer."""
