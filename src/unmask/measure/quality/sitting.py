"""One endpoint at one task: plays the items, from the journal where it has their answers."""

import asyncio
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from unmask.measure.client import Client, RequestLimits
from unmask.measure.endpoint import Endpoint
from unmask.measure.quality.journal import Journal, JournalEntry, key_of
from unmask.measure.quality.task import EvalTask
from unmask.measure.sample import Count, Sample, measure
from unmask.measure.sse import Json

_MAX_FAILURES_IN_A_ROW = 5
_REFUSALS = ("HTTP 400", "HTTP 413", "HTTP 422")  # of one request, by a server that is well


@dataclass(frozen=True)
class EvalPlan:
    limit: int | None
    concurrency: int
    max_tokens: int | None
    tokenizer: str
    limits: RequestLimits


class _Unanswered(Exception):
    """The request failed. That is no wrong answer, so its item stays unscored."""


class Sitting:
    def __init__(self, endpoint: Endpoint, task: EvalTask[Any], plan: EvalPlan, journal: Journal) -> None:
        self.endpoint = endpoint
        self.task = task
        self.size = min(task.size, plan.limit or task.size)
        self.played: dict[int, Any] = {}
        self.entries: dict[int, list[JournalEntry]] = {}  # each item's, turn by turn
        self.prompts: dict[int, str] = {}
        self.earlier_failures: list[JournalEntry] = []
        self._plan = plan
        self._journal = journal
        self._failures_in_a_row = 0
        self._has_answered = False
        self._has_answered_now = False  # rather than from the journal

    async def play(self, client: Client, count: Count) -> None:
        async def work() -> None:
            while len(self.entries) < self.size and self._failures_in_a_row < _MAX_FAILURES_IN_A_ROW:
                item = len(self.entries)
                self.entries[item] = []
                with contextlib.suppress(_Unanswered):
                    self.played[item] = await self.task.play(item, partial(self._ask, client, count, item))

        await asyncio.gather(*(work() for _ in range(self._plan.concurrency)))

    async def journalled_keys(self) -> set[str]:
        """Those of the journal's answers that this sitting would use. It sends nothing."""
        found = set()

        async def replay(item: int, keys: list[str], /, messages: Sequence[Json], **fields: Any) -> Sample:
            key = self._key(item, len(keys), self._request(messages, fields))
            if key not in self._journal.answers:
                raise _Unanswered
            keys.append(key)
            return self._journal.answers[key].sample

        for item in range(self.size):
            keys: list[str] = []
            with contextlib.suppress(_Unanswered):
                await self.task.play(item, partial(replay, item, keys))
            found.update(keys)
        return found

    def samples(self, item: int) -> list[Sample]:
        return [entry.sample for entry in self.entries.get(item, [])]

    async def _ask(self, client: Client, count: Count, item: int, /, messages: Sequence[Json], **fields: Any) -> Sample:
        request = self._request(messages, fields)
        key = self._key(item, len(self.entries[item]), request)
        content = messages[-1].get("content")
        self.prompts.setdefault(item, content if isinstance(content, str) else json.dumps(content))
        self.earlier_failures += self._journal.failures.get(key, [])
        entry = self._journal.answers.get(key)
        if not entry:
            sample = measure(await client.ask(request), count)
            entry = JournalEntry(key=key, concurrency=self._plan.concurrency, sample=sample)
            self._has_answered_now |= not sample.failure
            # Failures are kept, or resuming would hide them. Those before any answer are a wrong key or address.
            if self._has_answered_now:
                self._journal.add(entry)
        self.entries[item].append(entry)
        failure = entry.sample.failure
        if not failure:
            self._has_answered = True
            self._failures_in_a_row = 0  # after a replay too, or failures that were far apart would end a resumed run
            return entry.sample
        if not (self._has_answered and failure.startswith(_REFUSALS)):
            self._failures_in_a_row += 1
        raise _Unanswered

    def _request(self, messages: Sequence[Json], fields: Json) -> Json:
        return {"messages": list(messages), **fields, "max_tokens": self._plan.max_tokens or fields["max_tokens"]}

    def _key(self, item: int, turn: int, request: Json) -> str:
        endpoint = self.endpoint
        identity = [endpoint.place, endpoint.model, endpoint.extra, self._plan.tokenizer]
        return key_of(identity, self.task.name, item, turn, request)
