"""Decides which requests take part in a pass, and with how many rows."""

import functools
import math
import time
from collections import deque
from collections.abc import Sequence

from unmask.backends.cost import PassCost
from unmask.backends.interface import PAGE, Segment, pages_for
from unmask.backends.pages import PagePool
from unmask.decoding.decoder import Budget
from unmask.engine.groups import Group, Prefixes
from unmask.engine.request import Request

MAX_RUNNING = 64
MAX_DRAFT_ROWS = 32
MAX_TREE_ROWS = 63  # as many as a row's tree mask can name. A draft may have them where rows are nearly free

# The time that a pass may give to each kind of work, in sweeps over the weights. Rows would be the wrong measure:
# one costs ten times as much late in a long prompt, and a hundredth on a GPU.
PREFILL_ALONE = 16
PREFILL_BESIDE_DECODE = 8  # less, so that other people's streams keep moving
DECODE = 64
WIDE_STEP = 16  # a step that takes longer, such as a whole canvas's, is followed by as much time for the rest

_MANY_ROWS = 4096  # enough that arithmetic is all the cost


class Scheduler:
    """First come, first served, but that a short prompt does not wait for a long one to be read.

    When pages run out, the youngest request gives its up and is recomputed later.
    """

    def __init__(self, pool: PagePool, cost: PassCost, groups: Sequence[Group] = ()) -> None:
        self._pool = pool
        self._groups = groups
        self._cost = cost
        self._draft_rows = MAX_TREE_ROWS if cost(MAX_TREE_ROWS, 0) < 1.5 * cost(1, 0) else MAX_DRAFT_ROWS
        self._turn = 0
        self._time_owed = 0.0  # by the last wide steps
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0

    def schedule(self) -> list[tuple[Request, Budget]]:
        """If it leaves nothing running, the first waiting request can never fit."""
        self._reserve_pages()
        is_answering = any(not request.decoder.prefill_left for request in self.running)
        allowance = PREFILL_BESIDE_DECODE if is_answering else PREFILL_ALONE
        while (request := self._next_in(allowance)) and self._admit(request):
            pass

        slices = self._slices(allowance)
        answering = self._whose_turn()
        sequences = len(answering) + len(slices)
        prompt_rows = sum(slices.values())
        min_rows = sum(answering.values())
        context = sum(request.decoder.cached for request in (*answering, *slices)) // max(sequences, 1)

        def cost(rows: int) -> float:
            return self._cost(rows, context, sequences)

        wide_rows = sum(rows for rows in answering.values() if self._is_wide(rows))
        self._time_owed = cost(wide_rows) if wide_rows else self._time_owed - cost(prompt_rows + min_rows)

        # Prompts use up the rows that are free. But they must be read however few passes the answers take, so
        # counting their time would make drafts look cheap.
        prefill_time = cost(prompt_rows + min_rows) - cost(min_rows)

        @functools.cache
        def pass_time(rows_each: int) -> float:
            return cost(prompt_rows + min_rows + len(answering) * (rows_each - 1)) - prefill_time

        rows_for = dict.fromkeys(answering, self._draft_rows) | slices
        return [(request, Budget(rows, pass_time)) for request, rows in rows_for.items()]

    def provide(self, request: Request, segment: Segment) -> None:
        """Completes a planned segment with where windows and recurrent states are."""
        for group in self._groups:
            assert request.prefixes
            group.provide(request.prefixes, segment)

    def advance(self, request: Request, segment: Segment) -> None:
        """Follows a decoder that has taken its segment's output."""
        for group in self._groups:
            assert request.prefixes
            group.advance(request.prefixes, segment)

    def remember(self, request: Request, ended: bool = False) -> None:
        """Offers what the request has cached to later ones. Its prompt is a whole text, and so is its ended answer."""
        decoder = request.decoder
        kind = _cache_kind(request)
        if not kind or not decoder.params.cache_prompt:
            return
        keys = decoder.cache_keys[: decoder.cached + 1]
        ends = [len(decoder.params.prompt)]
        if ended and len(keys) > ends[0]:
            ends.append(len(keys))
        self._pool.remember(kind, keys, request.pages, ends)

    def retire(self, request: Request, sound: bool = True) -> None:
        """Takes a request out, wherever it is. The cache of one that failed is not `sound`, and is not reused."""
        (self.running if request in self.running else self.waiting).remove(request)
        if sound and request.pages:
            self.remember(request, ended=True)
        self._pool.release(request.pages)
        if request.prefixes:
            for group in self._groups:
                group.retire(request.prefixes, sound)
            request.prefixes = None

    def _reserve_pages(self) -> None:
        for request in self.running:
            while request in self.running and not self._pool.grow(request.pages, self._pages_needed(request)):
                youngest = self.running[-1]
                self.retire(youngest)
                youngest.decoder.cached = 0
                youngest.to_prefill = None
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _next_in(self, allowance: float) -> Request | None:
        """A request is admitted only when its reading can begin, so that it finds the prefixes of those before it."""
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return None
        prefilling = self._prefilling()
        backlog = sum(request.decoder.prefill_left * self._row_time(request.decoder.cached) for request in prefilling)
        if backlog < allowance:
            return self.waiting[0]
        # One that has the same long prompt as a reader is not short, so it still waits, and reads only the end.
        short = min(request.decoder.prefill_left for request in prefilling) / 2
        return next((own for own in self.waiting if self._to_prefill(own) < short and self._groups_admit(own)), None)

    def _to_prefill(self, request: Request) -> int:
        if request.to_prefill is None:
            kind = _cache_kind(request)
            known = self._pool.known(kind, _reusable(request)) if kind else 0
            request.to_prefill = len(request.decoder.tokens) - known
        return request.to_prefill

    def _groups_admit(self, request: Request) -> bool:
        prefixes = Prefixes(request.decoder, _cache_kind(request))
        return all(
            group.admits(prefixes, self._overshoot(request), len(_reusable(request)) - 1) for group in self._groups
        )

    def _admit(self, request: Request) -> bool:
        decoder = request.decoder
        kind = _cache_kind(request)
        if not self._groups_admit(request):
            return False
        prefixes = Prefixes(decoder, kind)
        lengths: list[int] = []
        if kind:
            for reader in self._prefilling():
                self.remember(reader)
            reusable = _reusable(request)
            lengths = self._pool.reusable(kind, reusable)
            resumable = (slots for slots in lengths if all(own.can_resume(prefixes, slots) for own in self._groups))
            decoder.cached = self._pool.reuse(kind, reusable[: next(resumable, 0) + 1], request.pages)
        # A spare page for each running request keeps a newcomer from being turned out again at once.
        if self._pages_needed(request) - len(request.pages) + len(self.running) > self._pool.available:
            self._pool.release(request.pages)
            decoder.cached = 0
            return False
        self._pool.grow(request.pages, self._pages_needed(request))
        request.prefixes = prefixes
        for group in self._groups:
            group.admit(prefixes, self._overshoot(request), max(lengths, default=0) // PAGE * PAGE)
        if request.started_at is None:
            request.started_at = time.perf_counter()
            request.reused = decoder.cached
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def _slices(self, allowance: float) -> dict[Request, int]:
        """Half of the reading time is the oldest prompt's, and the rest goes to the shortest first."""
        prefilling = self._prefilling()
        claims = [(request, allowance / 2) for request in prefilling[:1]]
        claims += [(request, 0) for request in sorted(prefilling, key=lambda request: request.decoder.prefill_left)]
        slices: dict[Request, int] = {}
        left = allowance
        for request, kept_back in claims:
            row_time = self._row_time(request.decoder.cached)
            had = slices.get(request, 0)
            rows = min(self._max_slice(request) - had, math.floor((left - kept_back) / row_time + 0.5))
            if rows > 0:
                slices[request] = had + rows
                left -= rows * row_time
        return slices

    def _max_slice(self, request: Request) -> int:
        assert request.prefixes
        return min([request.decoder.prefill_left, *(group.max_slice(request.prefixes) for group in self._groups)])

    def _whose_turn(self) -> dict[Request, int]:
        """The requests that answer in this pass, and their least rows. Wide steps take turns, and half the time."""
        self._turn += 1
        by_turn = sorted(self.running, key=lambda request: request.last_turn)
        steps = {request: request.decoder.min_rows for request in by_turn if not request.decoder.prefill_left}
        narrow = {request: rows for request, rows in steps.items() if not self._is_wide(rows)}
        if self._time_owed > 0 and (narrow or self._prefilling()):
            steps = narrow

        chosen: dict[Request, int] = {}
        room = DECODE / self._row_time(0)
        for request, rows in steps.items():
            room -= rows
            if room < 0 and chosen:
                break
            chosen[request] = rows
            request.last_turn = self._turn
        return chosen

    def _pages_needed(self, request: Request) -> int:
        return pages_for(request.decoder.slots_needed(self._draft_rows))

    def _overshoot(self, request: Request) -> int:
        """How far past its text a step may write."""
        return request.decoder.slots_needed(self._draft_rows) - len(request.decoder.tokens)

    def _is_wide(self, rows: int) -> bool:
        return rows * self._row_time(0) > WIDE_STEP

    def _prefilling(self) -> list[Request]:
        return [request for request in self.running if request.decoder.prefill_left]

    def _row_time(self, context: int) -> float:
        """At most one sweep, so that there are always enough rows to make a pass worth its overhead."""
        return min(1.0, self._cost(_MANY_ROWS, context) / _MANY_ROWS)


def _cache_kind(request: Request) -> str | None:
    """Prefixes are shared only between requests that attend alike and have the same scope."""
    decoder = request.decoder
    return f"{decoder.cache_kind}:{decoder.params.cache_scope}" if decoder.cache_kind else None


def _reusable(request: Request) -> list[int]:
    """At least one token is left to read, and a request that was turned out never counts as answering."""
    decoder = request.decoder
    return list(decoder.cache_keys[: min(request.reusable + 1, len(decoder.tokens) - (request.started_at is not None))])
