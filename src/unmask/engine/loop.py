"""The step loop: schedule, propose drafts, run one pass, take its outputs."""

import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from unmask import system
from unmask.backends.interface import Backend, Segment, SegmentOutput
from unmask.backends.pages import PagePool
from unmask.decoding.decoder import Budget
from unmask.decoding.speculative.drafter import Drafter
from unmask.engine.groups import groups_of
from unmask.engine.request import Request
from unmask.engine.scheduler import Scheduler
from unmask.errors import RequestError, UnavailableError

logger = logging.getLogger(__name__)

_In = TypeVar("_In")
_Out = TypeVar("_Out")


@dataclasses.dataclass
class Load:
    """What an engine has in hand, and what it has done since it started."""

    running: int = 0
    waiting: int = 0
    cache_share: float = 0.0
    prompt_tokens: int = 0
    sought_tokens: int = 0  # in the prefix cache
    cached_tokens: int = 0
    settled_tokens: int = 0
    passes: int = 0  # after the prompt, counted for each request
    preemptions: int = 0
    token_gaps: Counter[int] = dataclasses.field(default_factory=Counter)  # milliseconds between an answer's outputs


class Engine:
    """Runs requests on a thread of its own, which sleeps while there are none."""

    def __init__(self, backend: Backend, drafter: Drafter, prefix_cache_bytes: int) -> None:
        self.backend = backend
        self.drafter = drafter  # it may be exchanged while no request runs, and the prefix cache holds none
        idle_pages = -(-prefix_cache_bytes // backend.page_bytes)
        self.pool = PagePool(backend.page_count, idle_pages, self._copy_page)
        self.groups = groups_of(backend, idle_pages)
        self._scheduler = Scheduler(self.pool, backend.cost, self.groups)
        self._arrivals: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._totals = Load()
        self._accepting = True
        self._door = threading.Lock()  # so that no request slips in behind the end of the loop
        self._thread = threading.Thread(target=self._serve, name="unmask-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._accepting

    def load(self) -> Load:
        return dataclasses.replace(
            self._totals,
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting) + self._arrivals.qsize(),
            cache_share=1 - self.pool.available / self.backend.page_count,
            preemptions=self._scheduler.preemptions,
            token_gaps=self._totals.token_gaps.copy(),
        )

    def submit(self, request: Request) -> None:
        with self._door:
            if not self._accepting:
                raise UnavailableError("The model has been closed; load it again.")
            self._arrivals.put(request)

    def close(self) -> None:
        """Fails the requests that are left, and waits for the current pass."""
        self._arrivals.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._receive():
                self._step()
                if not self._scheduler.running and not self._scheduler.waiting:
                    self._return_memory()
        finally:
            with self._door:
                self._accepting = False
            while not self._arrivals.empty():
                if request := self._arrivals.get():
                    self._scheduler.waiting.append(request)
            for request in self._requests():
                closed = UnavailableError("The model was closed before it finished; load it again.")
                request.listener.ended(request, closed)

    def _return_memory(self) -> None:
        for group in self.groups:
            group.return_memory()
        if emptied := self.pool.shrink():
            self.backend.empty_pages(emptied)
            self.drafter.empty_pages(emptied)
            system.release_freed_memory()

    def _receive(self) -> bool:
        """Takes in new requests, waiting for one if there is nothing to do. False means close."""
        while not self._arrivals.empty() or not (self._scheduler.running or self._scheduler.waiting):
            if (request := self._arrivals.get()) is None:
                return False
            self._scheduler.waiting.append(request)
        return True

    def _step(self) -> None:
        for request in self._requests():
            if request.cancelled:
                self._end(request)

        budgets = self._schedule()
        self._propose(budgets)
        planned = self._plan(budgets)
        for request, output in self._batched(self.backend.run, planned).items():
            with self._failing(request):
                self._take(request, planned[request], output)

    def _schedule(self) -> dict[Request, Budget]:
        budgets = dict(self._scheduler.schedule())
        for request in self._scheduler.waiting:
            if request.started_at is not None:  # it has had to give up its pages
                request.decoder.release()
        if self._scheduler.waiting and not budgets:
            message = "The request needs more KV cache than there is; shorten it."
            self._end(self._scheduler.waiting[0], RequestError(message, code="context_length_exceeded"))
        return budgets

    def _propose(self, budgets: dict[Request, Budget]) -> None:
        """Takes out of `budgets` the requests whose drafting fails."""
        asked = {request: request.decoder.draft_request(request.pages, budget) for request, budget in budgets.items()}
        asking = {request: own for request, own in asked.items() if own}
        trees = self._batched(self.drafter.propose, asking)
        for request in asking:
            if request in trees:
                request.decoder.take_draft(trees[request])
            else:
                del budgets[request]

    def _plan(self, budgets: dict[Request, Budget]) -> dict[Request, Segment]:
        planned = {}
        for request, budget in budgets.items():
            with self._failing(request):
                if request.prefilled_at is None and not request.decoder.prefill_left:
                    self._note_prefilled(request)  # a canvas's first pass already denoises
                segment = request.decoder.plan(request.pages, budget)
                self._scheduler.provide(request, segment)
                request.listener.planned()
                planned[request] = segment
        return planned

    def _batched(self, run: Callable[[list[_In]], list[_Out]], inputs: dict[Request, _In]) -> dict[Request, _Out]:
        """A batch that fails is run again for each request alone, so that only the one at fault pays."""
        if len(inputs) > 1:
            try:
                return dict(zip(inputs, run(list(inputs.values())), strict=True))
            except Exception as error:
                logger.warning("A pass failed with %s; trying its requests one by one", type(error).__name__)
        outputs = {}
        for request, own in inputs.items():
            with self._failing(request):
                [outputs[request]] = run([own])
        return outputs

    def _take(self, request: Request, segment: Segment, output: SegmentOutput) -> None:
        decoder = request.decoder
        decoder.take(segment, output)
        self._scheduler.advance(request, segment)
        if request.prefilled_at is not None:
            request.passes += 1
            self._totals.passes += 1
        elif not decoder.prefill_left or decoder.cached >= len(decoder.params.prompt):
            self._note_prefilled(request)
        else:
            return
        if request.passes <= 1:
            self._scheduler.remember(request)
        settled = decoder.answer[request.reported :]
        if settled:
            self._note_settled(request, len(settled))
        if (settled and request.listener.settled(settled)) or decoder.done:
            self._end(request)

    def _note_settled(self, request: Request, count: int) -> None:
        now = time.perf_counter()
        if request.settled_at is not None:
            self._totals.token_gaps[round(1000 * (now - request.settled_at))] += 1
        request.settled_at = now
        request.reported += count
        self._totals.settled_tokens += count

    def _note_prefilled(self, request: Request) -> None:
        request.prefilled_at = time.perf_counter()
        self._totals.prompt_tokens += len(request.decoder.params.prompt)
        self._totals.sought_tokens += request.reusable
        self._totals.cached_tokens += request.reused

    def _copy_page(self, source: int, target: int) -> None:
        self.backend.copy_page(source, target)
        self.drafter.copy_page(source, target)

    def _requests(self) -> list[Request]:
        return [*self._scheduler.running, *self._scheduler.waiting]

    def _end(self, request: Request, error: Exception | None = None) -> None:
        self._scheduler.retire(request, sound=error is None)
        request.decoder.release()
        try:
            request.listener.ended(request, error)
        except Exception:
            logger.exception("A listener failed")

    @contextlib.contextmanager
    def _failing(self, *requests: Request) -> Iterator[None]:
        """A fault ends the requests that it touched, and no others."""
        try:
            yield
        except Exception as error:
            for request in requests:
                self._end(request, error)
