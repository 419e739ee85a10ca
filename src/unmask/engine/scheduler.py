"""Decides which jobs take part in a pass, and with how many rows."""

import functools
import math
import time
from collections import deque

from unmask.backends.cost import PassCost
from unmask.backends.interface import pages_for
from unmask.decoding.decoder import Budget
from unmask.engine.pages import PagePool
from unmask.engine.request import Job

MOST_RUNNING = 64
MOST_DRAFT_ROWS = 32

# The time that a pass may give to each kind of work, in sweeps over the weights. Rows would be the wrong measure:
# one costs ten times as much late in a long prompt, and a hundredth on a GPU.
READING_ALONE = 16
READING_BESIDE_ANSWERS = 8  # less, so that other people's streams keep moving
ANSWERING = 64

_MANY_ROWS = 4096  # enough that arithmetic is all the cost


class Scheduler:
    """First come, first served, but that a short prompt does not wait for a long one to be read.

    When pages run out, the youngest job gives its up and is recomputed later.
    """

    def __init__(self, pool: PagePool, cost: PassCost) -> None:
        self._pool = pool
        self._cost = cost
        self._turn = 0
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.preemptions = 0

    def schedule(self) -> list[tuple[Job, Budget]]:
        """If it leaves nothing running, the first waiting job can never fit."""
        self._reserve_pages()
        allowance = READING_ALONE if all(job.decoder.unread for job in self.running) else READING_BESIDE_ANSWERS
        while (job := self._next_in(allowance)) and self._admit(job):
            pass

        slices, answering = self._slices(allowance), self._whose_turn()
        sequences, prompt_rows = len(answering) + len(slices), sum(slices.values())
        context = sum(job.decoder.cached for job in (*answering, *slices)) // max(sequences, 1)
        least_rows = sum(answering.values())
        # Prompts use up the rows that are free. But they must be read however few passes the answers take, so
        # counting their time would make drafts look cheap.
        reading = self._cost(prompt_rows + least_rows, context, sequences) - self._cost(least_rows, context, sequences)

        @functools.cache
        def pass_time(rows_each: int) -> float:
            return self._cost(prompt_rows + least_rows + len(answering) * (rows_each - 1), context, sequences) - reading

        rows_for = dict.fromkeys(answering, MOST_DRAFT_ROWS) | slices
        return [(job, Budget(rows, pass_time)) for job, rows in rows_for.items()]

    def remember(self, job: Job) -> None:
        """Offers what the job has cached to later ones."""
        if (decoder := job.decoder).cache_kind:
            self._pool.remember(decoder.cache_kind, decoder.cache_keys[: decoder.cached + 1], job.pages)

    def retire(self, job: Job, sound: bool = True) -> None:
        """Takes a job out, wherever it is. The cache of one that failed is not `sound`, and is not reused."""
        (self.running if job in self.running else self.waiting).remove(job)
        if sound and job.pages:
            self.remember(job)
        self._pool.release(job.pages)

    def _reserve_pages(self) -> None:
        for job in self.running:
            while job in self.running and not self._pool.grow(job.pages, _pages_needed(job)):
                youngest = self.running[-1]
                self.retire(youngest)
                youngest.decoder.cached, youngest.to_read = 0, None
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _next_in(self, allowance: float) -> Job | None:
        """A job is admitted only when its reading can begin, so that it finds the prefixes of those before it."""
        if not self.waiting or len(self.running) >= MOST_RUNNING:
            return None
        readers = self._readers()
        if sum(job.decoder.unread * self._row_time(job.decoder.cached) for job in readers) < allowance:
            return self.waiting[0]
        # One that has the same long prompt as a reader is not short, so it still waits, and reads only the end.
        short = min(job.decoder.unread for job in readers) / 2
        return next((job for job in self.waiting if self._to_read(job) < short), None)

    def _to_read(self, job: Job) -> int:
        if job.to_read is None:
            kind = job.decoder.cache_kind
            job.to_read = len(job.decoder.tokens) - (self._pool.known(kind, _reusable(job)) if kind else 0)
        return job.to_read

    def _admit(self, job: Job) -> bool:
        decoder = job.decoder
        if decoder.cache_kind:
            for reader in self._readers():
                self.remember(reader)
            decoder.cached = self._pool.reuse(decoder.cache_kind, _reusable(job), job.pages)
        # A spare page for each running job keeps a newcomer from being turned out again at once.
        if _pages_needed(job) - len(job.pages) + len(self.running) > self._pool.available:
            self._pool.release(job.pages)
            decoder.cached = 0
            return False
        self._pool.grow(job.pages, _pages_needed(job))
        if job.started_at is None:
            job.started_at, job.reused = time.perf_counter(), decoder.cached
        self.waiting.remove(job)
        self.running.append(job)
        return True

    def _slices(self, allowance: float) -> dict[Job, int]:
        """Half of the reading time is the oldest prompt's, and the rest goes to the shortest first."""
        readers, slices, left = self._readers(), dict[Job, int](), allowance
        claims = [(job, allowance / 2) for job in readers[:1]]
        claims += [(job, 0) for job in sorted(readers, key=lambda job: job.decoder.unread)]
        for job, kept_back in claims:
            row_time, had = self._row_time(job.decoder.cached), slices.get(job, 0)
            if (rows := min(job.decoder.unread - had, math.floor((left - kept_back) / row_time + 0.5))) > 0:
                slices[job] = had + rows
                left -= rows * row_time
        return slices

    def _whose_turn(self) -> dict[Job, int]:
        """The jobs that answer in this pass, and their least rows. Steps of a whole canvas have to take turns."""
        self._turn += 1
        chosen, room = dict[Job, int](), ANSWERING / self._row_time(0)
        for job in sorted(self.running, key=lambda job: job.last_turn):
            if not job.decoder.unread:
                rows = job.decoder.least_rows
                if (room := room - rows) < 0 and chosen:
                    break
                chosen[job], job.last_turn = rows, self._turn
        return chosen

    def _readers(self) -> list[Job]:
        return [job for job in self.running if job.decoder.unread]

    def _row_time(self, context: int) -> float:
        """At most one sweep, so that there are always enough rows to make a pass worth its overhead."""
        return min(1.0, self._cost(_MANY_ROWS, context) / _MANY_ROWS)


def _reusable(job: Job) -> list[int]:
    """At least one token is left to read, and a job that was turned out never counts as answering."""
    decoder = job.decoder
    return list(decoder.cache_keys[: min(job.reusable + 1, len(decoder.tokens) - (job.started_at is not None))])


def _pages_needed(job: Job) -> int:
    return pages_for(job.decoder.slots_needed(MOST_DRAFT_ROWS))
