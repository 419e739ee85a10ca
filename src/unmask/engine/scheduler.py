"""Decides which requests take part in a pass, and with how many rows."""

import functools
import math
import time
from collections import deque

from unmask.backends.cost import PassCost
from unmask.backends.interface import pages_for
from unmask.backends.pages import PagePool
from unmask.decoding.decoder import Budget
from unmask.engine.request import Request

MAX_RUNNING = 64
MAX_DRAFT_ROWS = 32

# The time that a pass may give to each kind of work, in sweeps over the weights. Rows would be the wrong measure:
# one costs ten times as much late in a long prompt, and a hundredth on a GPU.
PREFILL_ALONE = 16
PREFILL_BESIDE_DECODE = 8  # less, so that other people's streams keep moving
DECODE = 64

_MANY_ROWS = 4096  # enough that arithmetic is all the cost


class Scheduler:
    """First come, first served, but that a short prompt does not wait for a long one to be read.

    When pages run out, the youngest request gives its up and is recomputed later.
    """

    def __init__(self, pool: PagePool, cost: PassCost) -> None:
        self._pool = pool
        self._cost = cost
        self._turn = 0
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0

    def schedule(self) -> list[tuple[Request, Budget]]:
        """If it leaves nothing running, the first waiting request can never fit."""
        self._reserve_pages()
        allowance = (
            PREFILL_ALONE if all(request.decoder.prefill_left for request in self.running) else PREFILL_BESIDE_DECODE
        )
        while (request := self._next_in(allowance)) and self._admit(request):
            pass

        slices, answering = self._slices(allowance), self._whose_turn()
        sequences, prompt_rows = len(answering) + len(slices), sum(slices.values())
        context = sum(request.decoder.cached for request in (*answering, *slices)) // max(sequences, 1)
        min_rows = sum(answering.values())
        # Prompts use up the rows that are free. But they must be read however few passes the answers take, so
        # counting their time would make drafts look cheap.
        reading = self._cost(prompt_rows + min_rows, context, sequences) - self._cost(min_rows, context, sequences)

        @functools.cache
        def pass_time(rows_each: int) -> float:
            return self._cost(prompt_rows + min_rows + len(answering) * (rows_each - 1), context, sequences) - reading

        rows_for = dict.fromkeys(answering, MAX_DRAFT_ROWS) | slices
        return [(request, Budget(rows, pass_time)) for request, rows in rows_for.items()]

    def remember(self, request: Request) -> None:
        """Offers what the request has cached to later ones."""
        if (decoder := request.decoder).cache_kind:
            self._pool.remember(decoder.cache_kind, decoder.cache_keys[: decoder.cached + 1], request.pages)

    def retire(self, request: Request, sound: bool = True) -> None:
        """Takes a request out, wherever it is. The cache of one that failed is not `sound`, and is not reused."""
        (self.running if request in self.running else self.waiting).remove(request)
        if sound and request.pages:
            self.remember(request)
        self._pool.release(request.pages)

    def _reserve_pages(self) -> None:
        for request in self.running:
            while request in self.running and not self._pool.grow(request.pages, _pages_needed(request)):
                youngest = self.running[-1]
                self.retire(youngest)
                youngest.decoder.cached, youngest.to_prefill = 0, None
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _next_in(self, allowance: float) -> Request | None:
        """A request is admitted only when its reading can begin, so that it finds the prefixes of those before it."""
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return None
        prefilling = self._prefilling()
        if (
            sum(request.decoder.prefill_left * self._row_time(request.decoder.cached) for request in prefilling)
            < allowance
        ):
            return self.waiting[0]
        # One that has the same long prompt as a reader is not short, so it still waits, and reads only the end.
        short = min(request.decoder.prefill_left for request in prefilling) / 2
        return next((request for request in self.waiting if self._to_prefill(request) < short), None)

    def _to_prefill(self, request: Request) -> int:
        if request.to_prefill is None:
            kind = request.decoder.cache_kind
            request.to_prefill = len(request.decoder.tokens) - (
                self._pool.known(kind, _reusable(request)) if kind else 0
            )
        return request.to_prefill

    def _admit(self, request: Request) -> bool:
        decoder = request.decoder
        if decoder.cache_kind:
            for reader in self._prefilling():
                self.remember(reader)
            decoder.cached = self._pool.reuse(decoder.cache_kind, _reusable(request), request.pages)
        # A spare page for each running request keeps a newcomer from being turned out again at once.
        if _pages_needed(request) - len(request.pages) + len(self.running) > self._pool.available:
            self._pool.release(request.pages)
            decoder.cached = 0
            return False
        self._pool.grow(request.pages, _pages_needed(request))
        if request.started_at is None:
            request.started_at, request.reused = time.perf_counter(), decoder.cached
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def _slices(self, allowance: float) -> dict[Request, int]:
        """Half of the reading time is the oldest prompt's, and the rest goes to the shortest first."""
        prefilling, slices, left = self._prefilling(), dict[Request, int](), allowance
        claims = [(request, allowance / 2) for request in prefilling[:1]]
        claims += [(request, 0) for request in sorted(prefilling, key=lambda request: request.decoder.prefill_left)]
        for request, kept_back in claims:
            row_time, had = self._row_time(request.decoder.cached), slices.get(request, 0)
            if (rows := min(request.decoder.prefill_left - had, math.floor((left - kept_back) / row_time + 0.5))) > 0:
                slices[request] = had + rows
                left -= rows * row_time
        return slices

    def _whose_turn(self) -> dict[Request, int]:
        """The requests that answer in this pass, and their least rows. Steps of a whole canvas have to take turns."""
        self._turn += 1
        chosen, room = dict[Request, int](), DECODE / self._row_time(0)
        for request in sorted(self.running, key=lambda request: request.last_turn):
            if not request.decoder.prefill_left:
                rows = request.decoder.min_rows
                if (room := room - rows) < 0 and chosen:
                    break
                chosen[request], request.last_turn = rows, self._turn
        return chosen

    def _prefilling(self) -> list[Request]:
        return [request for request in self.running if request.decoder.prefill_left]

    def _row_time(self, context: int) -> float:
        """At most one sweep, so that there are always enough rows to make a pass worth its overhead."""
        return min(1.0, self._cost(_MANY_ROWS, context) / _MANY_ROWS)


def _reusable(request: Request) -> list[int]:
    """At least one token is left to read, and a request that was turned out never counts as answering."""
    decoder = request.decoder
    return list(decoder.cache_keys[: min(request.reusable + 1, len(decoder.tokens) - (request.started_at is not None))])


def _pages_needed(request: Request) -> int:
    return pages_for(request.decoder.slots_needed(MAX_DRAFT_ROWS))
