"""Decides which jobs take part in a pass, and with how many rows."""

import time
from collections import deque

from unmask.backends.cost import PassCost
from unmask.backends.interface import pages_for
from unmask.decoding.decoder import Budget
from unmask.engine.job import Job
from unmask.engine.pages import PagePool

MOST_RUNNING = 64
MOST_DRAFT_ROWS = 32
PROMPT_ROWS = 128  # per pass
PROMPT_ROWS_BESIDE_ANSWERS = 64  # fewer, so that other people's streams keep moving


class Scheduler:
    """First come, first served. When pages run out, the youngest job gives its up and is recomputed later."""

    def __init__(self, pool: PagePool, cost: PassCost) -> None:
        self._pool = pool
        self._cost = cost
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []

    def schedule(self) -> list[tuple[Job, Budget]]:
        self._reserve_pages()
        answering = [job for job in self.running if not job.decoder.unread]
        allowance = PROMPT_ROWS_BESIDE_ANSWERS if answering else PROMPT_ROWS
        # A job is admitted only when its reading can begin, so that it finds the prefixes of those before it.
        while sum(job.decoder.unread for job in self.running) < allowance and self._admit():
            pass

        slices: dict[Job, int] = {}
        for job in self.running:
            if rows := min(job.decoder.unread, allowance - sum(slices.values())):
                slices[job] = rows
        sequences, prompt_rows = len(answering) + len(slices), sum(slices.values())
        context = sum(job.decoder.cached for job in (*answering, *slices)) // max(sequences, 1)

        def pass_time(rows_each: int) -> float:
            return self._cost(prompt_rows + len(answering) * rows_each, context, sequences)

        rows_for = dict.fromkeys(answering, MOST_DRAFT_ROWS) | slices
        return [(job, Budget(rows, pass_time)) for job, rows in rows_for.items()]

    def remember(self, job: Job) -> None:
        """Offers what the job has cached to later ones."""
        if (decoder := job.decoder).cache_kind:
            self._pool.remember(decoder.cache_kind, decoder.tokens[: decoder.cached + 1], job.pages)

    def retire(self, job: Job, sound: bool = True) -> None:
        """Takes a job out, wherever it is. The cache of one that failed is not `sound`, and is not reused."""
        (self.running if job in self.running else self.waiting).remove(job)
        if sound:
            self.remember(job)
        self._pool.release(job.pages)

    def _reserve_pages(self) -> None:
        for job in self.running:
            while job in self.running and not self._pool.grow(job.pages, _pages_needed(job)):
                youngest = self.running[-1]
                self.retire(youngest)
                youngest.decoder.cached = 0
                self.waiting.appendleft(youngest)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= MOST_RUNNING:
            return False
        # A spare page for each running job keeps a newcomer from being turned out again at once.
        if _pages_needed(self.waiting[0]) + len(self.running) > self._pool.available:
            return False
        job = self.waiting.popleft()
        decoder, is_new = job.decoder, job.started_at is None
        if decoder.cache_kind:
            # At least one token is left to read, and a job that was turned out never counts as answering.
            reusable = min(job.reusable + 1, len(decoder.tokens) - (not is_new))
            decoder.cached = self._pool.reuse(decoder.cache_kind, decoder.tokens[:reusable], job.pages)
        self._pool.grow(job.pages, _pages_needed(job))
        if is_new:
            job.started_at, job.reused = time.perf_counter(), decoder.cached
        self.running.append(job)
        return True


def _pages_needed(job: Job) -> int:
    return pages_for(job.decoder.slots_needed(MOST_DRAFT_ROWS))
