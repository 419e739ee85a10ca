"""The step loop: schedule, plan, run one pass, take the readouts."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Iterator

from unmask.backends.interface import Backend, Readout, Segment
from unmask.engine.job import Job
from unmask.engine.pages import PagePool
from unmask.engine.scheduler import Scheduler
from unmask.errors import UnmaskError

logger = logging.getLogger(__name__)


class Engine:
    """Runs jobs on a thread of its own, which sleeps while there are none."""

    def __init__(self, backend: Backend, prefix_cache_bytes: int) -> None:
        self.backend = backend
        self.pool = PagePool(backend.page_count, -(-prefix_cache_bytes // backend.page_bytes), backend.copy_page)
        self._scheduler = Scheduler(self.pool, backend.cost)
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._accepting = True
        self._door = threading.Lock()  # so that no job slips in behind the end of the loop
        self._thread = threading.Thread(target=self._serve, name="unmask-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._accepting

    def submit(self, job: Job) -> None:
        with self._door:
            if not self._accepting:
                raise UnmaskError("The model has been closed; load it again.")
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
                job.listener.ended(job, UnmaskError("The model was closed before it finished; load it again."))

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

        planned: dict[Job, Segment] = {}
        for job, budget in self._scheduler.schedule():
            with self._failing(job):
                planned[job] = job.decoder.plan(job.pages, budget)
                job.listener.planned()

        readouts: list[Readout] = []
        if planned:
            with self._failing(*planned):
                readouts = self.backend.run(list(planned.values()))

        for (job, segment), readout in zip(planned.items(), readouts, strict=False):
            with self._failing(job):
                self._take(job, segment, readout)

    def _take(self, job: Job, segment: Segment, readout: Readout) -> None:
        decoder = job.decoder
        decoder.take(segment, readout)
        if job.prompt_read_at is not None:
            job.passes += 1
        elif not decoder.unread or decoder.cached >= len(decoder.task.prompt):
            job.prompt_read_at = time.perf_counter()
            self._scheduler.remember(job)
        if job.prompt_read_at is None:
            return
        settled, job.reported = decoder.answer[job.reported :], len(decoder.answer)
        if (settled and job.listener.settled(settled)) or decoder.done:
            self._end(job)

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
