"""The step loop: schedule, plan, run one pass, take the readouts."""

import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Iterator

from unmask.backends.interface import Backend, Readout, Segment
from unmask.engine.pages import PagePool
from unmask.engine.request import Job
from unmask.engine.scheduler import Scheduler
from unmask.errors import RequestError, UnavailableError

logger = logging.getLogger(__name__)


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
    passes: int = 0  # after the prompt, counted for each job
    preemptions: int = 0


class Engine:
    """Runs jobs on a thread of its own, which sleeps while there are none."""

    def __init__(self, backend: Backend, prefix_cache_bytes: int) -> None:
        self.backend = backend
        self.pool = PagePool(backend.page_count, -(-prefix_cache_bytes // backend.page_bytes), backend.copy_page)
        self._scheduler = Scheduler(self.pool, backend.cost)
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._totals = Load()
        self._accepting = True
        self._door = threading.Lock()  # so that no job slips in behind the end of the loop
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
        )

    def submit(self, job: Job) -> None:
        with self._door:
            if not self._accepting:
                raise UnavailableError("The model has been closed; load it again.")
            self._arrivals.put(job)

    def close(self) -> None:
        """Fails the jobs that are left, and waits for the current pass."""
        self._arrivals.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._receive():
                self._step()
                if not self._scheduler.running and not self._scheduler.waiting:
                    self.backend.empty_pages(self.pool.shrink())
        finally:
            with self._door:
                self._accepting = False
            while not self._arrivals.empty():
                if job := self._arrivals.get():
                    self._scheduler.waiting.append(job)
            for job in self._jobs():
                job.listener.ended(job, UnavailableError("The model was closed before it finished; load it again."))

    def _receive(self) -> bool:
        """Takes in new jobs, waiting for one if there is nothing to do. False means close."""
        while not self._arrivals.empty() or not (self._scheduler.running or self._scheduler.waiting):
            if (job := self._arrivals.get()) is None:
                return False
            self._scheduler.waiting.append(job)
        return True

    def _step(self) -> None:
        for job in self._jobs():
            if job.cancelled:
                self._end(job)

        budgets, planned = self._scheduler.schedule(), dict[Job, Segment]()
        if self._scheduler.waiting and not budgets:
            message = "The request needs more KV cache than there is; shorten it."
            self._end(self._scheduler.waiting[0], RequestError(message, code="context_length_exceeded"))
        for job, budget in budgets:
            with self._failing(job):
                if job.prompt_read_at is None and not job.decoder.unread:  # a canvas's first pass already denoises
                    self._note_prompt_read(job)
                planned[job] = job.decoder.plan(job.pages, budget)
                job.listener.planned()
        for job, readout in self._run(planned).items():
            with self._failing(job):
                self._take(job, planned[job], readout)

    def _run(self, planned: dict[Job, Segment]) -> dict[Job, Readout]:
        """A pass that fails is run again for each job alone, so that only the one at fault pays."""
        if len(planned) > 1:
            try:
                return dict(zip(planned, self.backend.run(list(planned.values())), strict=True))
            except Exception as error:
                logger.warning("A pass failed with %s; trying its requests one by one", type(error).__name__)
        readouts = {}
        for job, segment in planned.items():
            with self._failing(job):
                [readouts[job]] = self.backend.run([segment])
        return readouts

    def _take(self, job: Job, segment: Segment, readout: Readout) -> None:
        decoder = job.decoder
        decoder.take(segment, readout)
        if job.prompt_read_at is not None:
            job.passes += 1
            self._totals.passes += 1
        elif not decoder.unread or decoder.cached >= len(decoder.task.prompt):
            self._note_prompt_read(job)
        else:
            return
        if job.passes <= 1:
            self._scheduler.remember(job)
        settled, job.reported = decoder.answer[job.reported :], len(decoder.answer)
        self._totals.settled_tokens += len(settled)
        if (settled and job.listener.settled(settled)) or decoder.done:
            self._end(job)

    def _note_prompt_read(self, job: Job) -> None:
        job.prompt_read_at = time.perf_counter()
        self._totals.prompt_tokens += len(job.decoder.task.prompt)
        self._totals.sought_tokens += job.reusable
        self._totals.cached_tokens += job.reused

    def _jobs(self) -> list[Job]:
        return [*self._scheduler.running, *self._scheduler.waiting]

    def _end(self, job: Job, error: Exception | None = None) -> None:
        self._scheduler.retire(job, sound=error is None)
        try:
            job.listener.ended(job, error)
        except Exception:
            logger.exception("A listener failed")

    @contextlib.contextmanager
    def _failing(self, *jobs: Job) -> Iterator[None]:
        """A fault ends the jobs that it touched, and no others."""
        try:
            yield
        except Exception as error:
            for job in jobs:
                self._end(job, error)
