"""Plays each task against each endpoint in turn, and keeps the scores with the speed of the same requests."""

import asyncio
import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.measure import intervals, output, summary, tables
from unmask.measure.client import connected
from unmask.measure.endpoint import Endpoint
from unmask.measure.files import read_file
from unmask.measure.local import this_machine
from unmask.measure.quality.journal import Journal
from unmask.measure.quality.sitting import EvalPlan, Sitting
from unmask.measure.quality.task import EvalTask, ItemVerdict
from unmask.measure.results import EvalResult, ItemRecord, ScoreRow, parse_result
from unmask.measure.sample import Count
from unmask.progress import say


class Evaluation:
    def __init__(self, endpoints: list[Endpoint], plan: EvalPlan, out: Path, overwrite: bool) -> None:
        """Refuses at once the files that cannot be this run's. The rest is settled when the models are known."""
        self._plan = plan
        self._out = out
        self._overwrite = overwrite
        self._journal = Journal(out)
        self._unfinished = self._read_unfinished(endpoints)
        self.result = EvalResult(settings=dataclasses.asdict(plan) | {"client": this_machine()}, endpoints=endpoints)
        if not overwrite and not self._unfinished:
            output.refuse_to_replace([out, output.csv_beside(out)])
        if not overwrite and self._journal.is_foreign:
            output.refuse_to_replace([self._journal.path])

    def run(self, tasks: Sequence[EvalTask[Any]], count: Count) -> None:
        asyncio.run(self._take_over_journal(tasks))
        output.save(self.result, self._out)
        for task in tasks:
            sittings = asyncio.run(self._sit_all(task, count))
            for sitting in sittings:
                verdicts = task.judge(sitting.played)
                self.result.rows.append(self._row(sitting, verdicts, first=sittings[0]))
                self.result.items += [_item(sitting, item, verdicts.get(item)) for item in sitting.entries]
            self.result.complete = task is tasks[-1] and not any(row.unscored for row in self.result.rows)
            output.save(self.result, self._out)
        if self.result.complete:
            self._journal.remove()

    def print(self) -> None:
        for task in dict.fromkeys(row.task for row in self.result.rows):
            rows = [row for row in self.result.rows if row.task == task]
            notes = [f"Scored: {rows[0].protocol}. Times and rates are medians, with p95 in brackets."]
            notes += [f"{row.name}: {_details(row)}" for row in rows if row.details]
            notes += tables.flag_notes((row.name, row) for row in rows)
            tables.print_table(task, [_shown(row) for row in rows], notes)

    def _read_unfinished(self, endpoints: Sequence[Endpoint]) -> EvalResult | None:
        """The result at `out`, if it is of an unfinished run on these endpoints, and the journal has its answers."""
        try:
            earlier = parse_result(read_file(self._out), self._out) if self._out.is_file() else None
        except UnmaskError:
            return None
        if not isinstance(earlier, EvalResult) or earlier.complete:
            return None
        if self._journal.answers:
            return earlier
        same_places = {own.place for own in earlier.endpoints} <= {own.place for own in endpoints}
        return earlier if same_places and not any(row.count for row in earlier.rows) else None

    async def _take_over_journal(self, tasks: Sequence[EvalTask[Any]]) -> None:
        """A journal is this run's if the run would use every answer in it. Then resuming loses nothing."""
        journal = self._journal
        used: set[str] = set()
        async with connected(self.result.endpoints, self._plan.limits, self._unfinished_models()):
            for task in tasks if journal.answers else []:
                for endpoint in self.result.endpoints:
                    used |= await Sitting(endpoint, task, self._plan, journal).journalled_keys()
        others = len(journal.answers) - len(used)
        if others and not self._overwrite:
            remedy = "finish that run, choose another --out, or add --overwrite"
            raise UnmaskError(f"{journal.path} holds {others} answers of another run; {remedy}.")
        if used:
            say(f"Resuming with {len(used)} answers from {journal.path}")
        else:
            journal.remove()
            journal.failures.clear()

    def _unfinished_models(self) -> dict[str | bool, str | None]:
        """What each endpoint served before, in case it is now too ill to say."""
        return {own.place: own.model for own in self._unfinished.endpoints} if self._unfinished else {}

    async def _sit_all(self, task: EvalTask[Any], count: Count) -> list[Sitting]:
        sittings = []
        async with connected(self.result.endpoints, self._plan.limits) as clients:
            for client in clients:
                sitting = Sitting(client.endpoint, task, self._plan, self._journal)
                say(tables.printable(f"Asking {client.endpoint.name}: {task.name}, {sitting.size} items"))
                await sitting.play(client, count)
                sittings.append(sitting)
        return sittings

    def _row(self, sitting: Sitting, verdicts: dict[int, ItemVerdict], first: Sitting) -> ScoreRow:
        concurrency = self._plan.concurrency
        count = len(verdicts)
        entries = [*sitting.earlier_failures, *(entry for own in sitting.entries.values() for entry in own)]
        samples = [entry.sample for entry in entries]
        # A resumed run may have another concurrency, and speeds at two loads make no one figure.
        like = [entry.sample for entry in entries if entry.concurrency == concurrency or entry.sample.failure]
        scored = [sample for item in verdicts for sample in sitting.samples(item)]
        score = statistics.fmean(verdict.score for verdict in verdicts.values()) if count else None
        row = ScoreRow(
            **dict(summary.speed(sitting.endpoint, concurrency, like)),
            task=sitting.task.name,
            protocol=sitting.task.protocol,
            score=score,
            interval=None if score is None else intervals.wilson(score, count),
            count=count,
            unscored=sitting.size - count,
        )
        row.requests = len(samples)
        row.setbacks = summary.setbacks(samples)
        row.artifacts = summary.artifacts(samples)
        row.cost_per_task = summary.cost(sitting.endpoint, samples, tasks=count)
        if count:
            row.details = sitting.task.details(list(sitting.played.values()), sum(own.tokens for own in scored))
        if sitting is not first:
            row.same_answers = sum(_replies(sitting, item) == _replies(first, item) for item in verdicts)
        if cut := sum(sample.cut for sample in scored):
            row.flags.append(f"{cut} answers reached the token limit")
        return row


def _replies(sitting: Sitting, item: int) -> list[object]:
    return [(sample.text, sample.calls) for sample in sitting.samples(item)]


def _item(sitting: Sitting, item: int, verdict: ItemVerdict | None) -> ItemRecord:
    samples = sitting.samples(item)
    return ItemRecord(
        name=sitting.endpoint.name,
        task=sitting.task.name,
        item=item,
        id=sitting.task.item_id(item),
        prompt=sitting.prompts.get(item),
        score=verdict.score if verdict else None,
        reason=verdict.reason if verdict else "",
        failure=None if verdict else samples[-1].failure,
        answers=[sample.text for sample in samples],
        calls=[call for sample in samples for call in sample.calls],
        completion_s=sum(sample.completion_s for sample in samples),
    )


def _shown(row: ScoreRow) -> dict[str, str]:
    return {
        "Endpoint": row.name,
        "Score (95% interval)": tables.score(row.score, row.interval),
        "Scored": f"{row.count}/{row.count + row.unscored}",
        "Success": tables.percent(row.success),
        "Same answers": tables.MISSING if row.same_answers is None else str(row.same_answers),
        "First answer, s": tables.both(row.first_answer_s),
        "Complete, s": tables.both(row.completion_s),
        "End to end, tok/s": tables.both(row.tokens_per_s),
        "Cost a right answer": tables.figure(row.cost_per_right_answer),
    }


def _details(row: ScoreRow) -> str:
    return "; ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in row.details.items())
