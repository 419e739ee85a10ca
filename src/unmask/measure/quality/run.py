"""Plays each task against each endpoint in turn, and keeps the scores with the speed of the same requests."""

import asyncio
import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unmask.measure import summary, tables
from unmask.measure.client import Client, RequestLimits, connected
from unmask.measure.endpoint import Endpoint
from unmask.measure.local import this_machine
from unmask.measure.quality.journal import Journal, JournalEntry, key_of
from unmask.measure.quality.task import EvalTask, ItemVerdict
from unmask.measure.results import EvalResult, ScoreRow
from unmask.measure.sample import Count, measure
from unmask.measure.sse import Json

_MAX_FAILURES_IN_A_ROW = 5


@dataclass(frozen=True)
class EvalPlan:
    limit: int | None
    concurrency: int
    max_tokens: int | None
    tokenizer: str
    limits: RequestLimits


@dataclass
class _Sitting:
    """One endpoint at one task."""

    client: Client
    task: EvalTask[Any]
    size: int
    played: dict[int, Any] = field(default_factory=dict)
    entries: dict[int, list[JournalEntry]] = field(default_factory=dict)
    failures_in_a_row: int = 0

    def answers(self, item: int) -> list[str]:
        return [entry.sample.text for entry in self.entries.get(item, [])]


class _Unanswered(Exception):
    """The request failed. That is no wrong answer, so its item stays unscored."""


class Evaluation:
    def __init__(self, endpoints: list[Endpoint], plan: EvalPlan, count: Count, out: Path, say: Callable[[str], None]):
        self._plan, self._count, self._out, self._say = plan, count, out, say
        self.result = EvalResult(settings=dataclasses.asdict(plan) | {"client": this_machine()}, endpoints=endpoints)

    def run(self, tasks: Sequence[EvalTask[Any]]) -> None:
        journal = Journal(self._out.with_name(f"{self._out.name}.unfinished"))
        if journal.earlier:
            self._say(f"Resuming with the {len(journal.earlier)} answers in {journal.path}")
        try:
            for task in tasks:
                sittings = asyncio.run(self._sit_all(task, journal))
                for sitting in sittings:
                    self._record(sitting, task.judge(sitting.played), first=sittings[0])
                self._save()
            self.result.complete = not any(row.unscored for row in self.result.rows)
            self._save()
        finally:
            journal.close(self.result.complete)

    def print(self) -> None:
        for endpoint in self.result.endpoints:
            rows = [row for row in self.result.rows if row.name == endpoint.name]
            notes = [f"{row.task}: {row.protocol}{_details(row)}" for row in rows]
            notes += tables.flag_notes((row.task, row) for row in rows)
            tables.print_table(endpoint.name, [_shown(row) for row in rows], notes)

    async def _sit_all(self, task: EvalTask[Any], journal: Journal) -> list[_Sitting]:
        async with connected(self.result.endpoints, self._plan.limits) as clients:
            sittings = [_Sitting(client, task, min(task.size, self._plan.limit or task.size)) for client in clients]
            for sitting in sittings:
                self._say(f"Asking {tables.printable(sitting.client.endpoint.name)}: {task.name}, {sitting.size} items")
                await asyncio.gather(*(self._work(sitting, journal) for _ in range(self._plan.concurrency)))
            return sittings

    async def _work(self, sitting: _Sitting, journal: Journal) -> None:
        async def ask(messages: Sequence[Json], **fields: Any) -> str:
            request = {
                "messages": list(messages),
                **fields,
                "max_tokens": self._plan.max_tokens or fields["max_tokens"],
            }
            entries = sitting.entries[item]
            key = key_of(identity, sitting.task.name, item, len(entries), request)
            if not (entry := journal.earlier.get(key)):
                sample = measure(await sitting.client.ask(request), self._count)
                entry = JournalEntry(key=key, concurrency=self._plan.concurrency, sample=sample)
                if not sample.failure:
                    journal.add(entry)
            # A replayed answer ends a row too, or a resumed run would stop at failures that were far apart.
            sitting.failures_in_a_row = sitting.failures_in_a_row + 1 if entry.sample.failure else 0
            entries.append(entry)
            if entry.sample.failure:
                raise _Unanswered
            return entry.sample.text

        endpoint = sitting.client.endpoint
        place = endpoint.source or endpoint.local or endpoint.url  # a local server's port changes with each run
        identity = [place, endpoint.model, endpoint.extra, self._plan.tokenizer]
        while (item := len(sitting.entries)) < sitting.size and sitting.failures_in_a_row < _MAX_FAILURES_IN_A_ROW:
            sitting.entries[item] = []
            with contextlib.suppress(_Unanswered):
                sitting.played[item] = await sitting.task.play(item, ask)

    def _record(self, sitting: _Sitting, verdicts: dict[int, ItemVerdict], first: _Sitting) -> None:
        endpoint, task, count = sitting.client.endpoint, sitting.task, len(verdicts)
        entries = [entry for own in sitting.entries.values() for entry in own]
        # A resumed run may have another concurrency, and speeds at two loads make no one figure.
        like = [entry.sample for entry in entries if entry.concurrency == self._plan.concurrency]
        scored = [entry.sample for item in verdicts for entry in sitting.entries[item]]
        score = statistics.fmean(verdict.score for verdict in verdicts.values()) if count else None
        row = ScoreRow(
            **dict(summary.speed(endpoint, self._plan.concurrency, like)),
            task=task.name,
            protocol=task.protocol,
            score=score,
            interval=None if score is None else summary.wilson(score, count),
            count=count,
            unscored=sitting.size - count,
            details=task.details(list(sitting.played.values()), sum(s.tokens for s in scored)) if count else {},
        )
        row.cost_per_task = summary.cost(endpoint, [entry.sample for entry in entries], tasks=count)
        if sitting is not first:
            row.same_answers = sum(sitting.answers(item) == first.answers(item) for item in verdicts)
        if cut := sum(sample.finish_reason == "length" for sample in scored):
            row.flags.append(f"{cut} answers reached the token limit")
        self.result.rows.append(row)
        for item, own in sorted(sitting.entries.items()):
            outcome = dataclasses.asdict(verdicts[item]) if item in verdicts else {"failure": own[-1].sample.failure}
            about = {"name": endpoint.name, "task": task.name, "item": item}
            self.result.items.append(about | outcome | {"answers": sitting.answers(item)})

    def _save(self) -> None:
        self.result.save(self._out)
        tables.write_csv(self._out.with_suffix(".csv"), [tables.flattened(row) for row in self.result.rows])


def _shown(row: ScoreRow) -> dict[str, str]:
    return {
        "EvalTask": row.task,
        "Score (95% interval)": tables.score(row.score, row.interval),
        "Scored": f"{row.count}/{row.count + row.unscored}",
        "Same answers": tables.MISSING if row.same_answers is None else str(row.same_answers),
        "First answer, s": tables.both(row.first_answer_s),
        "End to end, tok/s": tables.both(row.tokens_per_s),
        "Cost a task": tables.figure(row.cost_per_task),
    }


def _details(row: ScoreRow) -> str:
    return "".join(f"; {name.replace('_', ' ')} {value:.4g}" for name, value in row.details.items())
