"""A request as the engine sees it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from unmask.decoding.decoder import Decoder, Settled
from unmask.engine.groups import Prefixes


class Listener(Protocol):
    """Called on the engine's thread, so it must never block."""

    def planned(self) -> None:
        """Says that the decoder's draft for the next pass stands."""

    def settled(self, tokens: Sequence[Settled]) -> bool:
        """Takes newly settled tokens. True ends the request."""

    def ended(self, request: "Request", error: BaseException | None) -> None:
        """Called once, after the request's pages are released."""


@dataclass(eq=False, slots=True)
class Request:
    decoder: Decoder
    listener: Listener
    reusable: int  # how many prompt tokens may come from the prefix cache
    cancelled: bool = False  # any thread may set it
    pages: list[int] = field(default_factory=list)
    prefixes: Prefixes | None = None  # while it runs
    reused: int = 0
    reported: int = 0  # tokens that the listener has had
    passes: int = 0  # since the prompt was read
    to_prefill: int | None = None  # the scheduler's estimate, while it waits
    last_turn: int = 0
    submitted_at: float = field(default_factory=time.perf_counter)
    started_at: float | None = None
    prefilled_at: float | None = None
    settled_at: float | None = None  # when the listener last had tokens
