"""Sends the requests in rounds. Endpoints take turns, so that a slow spell of the network or machine hits them all."""

import asyncio
import dataclasses
import itertools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from unmask.measure import output, summary, tables, validity
from unmask.measure.bench import padding, workloads
from unmask.measure.bench.sustained import sustained_rate
from unmask.measure.client import Client, RequestLimits, connected
from unmask.measure.endpoint import Endpoint
from unmask.measure.local import this_machine
from unmask.measure.results import BenchResult, BenchRow, describe_case
from unmask.measure.sample import Count, Sample, measure
from unmask.measure.sse import Json
from unmask.measure.task_file import UserTask
from unmask.progress import say

DEFAULT_LENGTHS = (20, 500, 2000)
DEFAULT_REQUESTS = 10
_THINKING_ROOM = 4096  # most APIs count reasoning against max_tokens
_MAX_FAILED_ROUNDS = 3
_SAVE_EVERY_S = 5
_INPUT_TOLERANCE = 1.25
_LEGEND = [
    "End to end: one answer's tokens over its whole time, the wait included. Compare endpoints by this.",
    "Sustained: the extra tokens of a longer answer over its extra time, so without the wait.",
    "Total: the tokens of all answers that ran at once, over their time.",
]

Rounds = list[list[Sample]]


@dataclass(frozen=True)
class BenchPlan:
    workloads: Sequence[str]  # built-in ones, and the names of the user's files
    lengths: Sequence[int]  # if empty, the defaults; a user's prompts are then answered at their own
    input_lengths: Sequence[int]
    concurrency: Sequence[int]
    requests: int | None
    tokenizer: str
    seed: int
    limits: RequestLimits


@dataclass(frozen=True)
class BenchCase:
    """What one row measures."""

    workload: str
    input_length: int | None
    concurrency: int
    length: int | None


class Bench:
    def __init__(
        self,
        endpoints: list[Endpoint],
        plan: BenchPlan,
        prompts: Mapping[str, Sequence[UserTask]],
        count: Count,
        out: Path,
    ) -> None:
        self._plan = plan
        self._prompts = prompts
        self._count = count
        self._out = out
        self._rounds: dict[tuple[str, BenchCase], Rounds] = defaultdict(list)  # by the endpoint's name
        self._input_tokens: dict[tuple[str, BenchCase], list[int]] = defaultdict(list)
        self._seen: set[tuple[str, str, int]] = set()  # the user's prompts that each host has had
        self._thinking_room: dict[str, int] = {}
        self._saved_at = 0.0
        settings = dataclasses.asdict(plan) | {"workload": ", ".join(plan.workloads), "client": this_machine()}
        self.result = BenchResult(settings=settings, endpoints=endpoints)

    async def run(self) -> None:
        async with connected(self.result.endpoints, self._plan.limits) as clients:
            try:
                self._save()
                for client in clients:
                    await self._warm_up(client)
                if working := [client for client in clients if not client.endpoint.failure]:
                    for case in self._cases():
                        say(tables.printable(f"Timing {describe_case(**dataclasses.asdict(case))}"))
                        await self._time(working, case)
                self.result.complete = True
            finally:
                self._save()

    def print(self) -> None:
        for endpoint in self.result.endpoints:
            rows = [row for row in self.result.rows if row.name == endpoint.name]
            notes = tables.flag_notes((row.label, row) for row in rows)
            if endpoint.failure:
                notes.append(f"! Not measured: {endpoint.failure}")
            if endpoint is self.result.endpoints[-1] and self.result.rows:
                notes += ["", *_LEGEND] if notes else _LEGEND
            tables.print_table(f"{endpoint.name}: median (p95)", [_shown(row) for row in rows], notes)

    def _cases(self) -> list[BenchCase]:
        plan = self._plan
        input_lengths: Sequence[int | None] = plan.input_lengths or [None]
        return [
            BenchCase(workload, input_length, concurrency, length)
            for workload, input_length, concurrency in itertools.product(
                plan.workloads, input_lengths, plan.concurrency
            )
            for length in self._lengths(workload)
        ]

    def _lengths(self, workload: str) -> Sequence[int | None]:
        return self._plan.lengths or ([None] if workload in self._prompts else DEFAULT_LENGTHS)

    def _requests(self, case: BenchCase) -> int:
        return self._plan.requests or len(self._prompts.get(case.workload, ())) or DEFAULT_REQUESTS

    async def _warm_up(self, client: Client) -> None:
        """Also shows whether the model reasons before it answers."""
        request = workloads.request("prose", 64, number=-1, tag=self._tag(client, "warm-up"))
        sample = measure(await client.ask(request), self._count)
        reasons = sample.reasoning_tokens or sample.usage.reasoning_tokens or not sample.tokens
        self._thinking_room[client.endpoint.name] = _THINKING_ROOM if reasons and not sample.failure else 0
        if sample.failure:
            self.result.requests.append({"name": client.endpoint.name, "warm_up": True, **sample.model_dump()})
            # A rate limit or a fault of the server's may pass, and is itself a result.
            if not sample.failure.startswith(("HTTP 429", "HTTP 5", "aborted", "stream: The server failed")):
                client.endpoint.failure = sample.failure

    async def _time(self, clients: Sequence[Client], case: BenchCase) -> None:
        for turn, first in enumerate(range(0, self._requests(case), case.concurrency)):
            for place in range(turn, turn + len(clients)):
                client = clients[place % len(clients)]
                rounds = self._rounds[client.endpoint.name, case]
                if not _hopeless(rounds):
                    rounds.append(await self._round(client, case, range(first, first + case.concurrency)))
            # Saving takes longer as the results grow, so it also gets rarer.
            if time.monotonic() - self._saved_at > _SAVE_EVERY_S + len(self.result.requests) / 200:
                self._save()

    async def _round(self, client: Client, case: BenchCase, numbers: range) -> list[Sample]:
        name = client.endpoint.name
        requests = [self._request(client, case, number) for number in numbers]
        recordings = await asyncio.gather(*map(client.ask, requests))
        # Counting tokens waits for the round's end, or it would delay the stamps of the other streams.
        samples = [measure(recording, self._count) for recording in recordings]
        for request, sample in zip(requests, samples, strict=True):
            if not sample.failure:
                sample.failure = _failure(client.body(request), sample)
            self._input_tokens[name, case].append(padding.input_tokens(request, self._count))
            sent = {"messages": request["messages"], "max_tokens": request["max_tokens"]}
            self.result.requests.append({"name": name} | dataclasses.asdict(case) | sent | sample.model_dump())
        return samples

    def _request(self, client: Client, case: BenchCase, number: int) -> Json:
        tag = self._tag(client, case, number)
        if prompts := self._prompts.get(case.workload):
            request = prompts[number % len(prompts)].request()
            request["max_tokens"] = case.length or request["max_tokens"]
            sending = client.endpoint.host, case.workload, number % len(prompts)
            if sending in self._seen:  # the first time, it goes exactly as the user wrote it
                request = padding.opened_with(request, workloads.opening(tag))
            self._seen.add(sending)
        else:
            assert case.length
            request = workloads.request(case.workload, case.length, number, tag)
        request["max_tokens"] += self._thinking_room[client.endpoint.name]
        return padding.padded(request, case.input_length, tag, self._count) if case.input_length else request

    def _tag(self, client: Client, *place: object) -> int:
        """Every endpoint gets the same prompts, unless two share a host and so perhaps a cache."""
        sharing = [other.name for other in self.result.endpoints if other.host == client.endpoint.host]
        dice = random.Random(repr((self._plan.seed, sharing.index(client.endpoint.name), place)))
        return dice.randrange(10**5, 10**6)

    def _save(self) -> None:
        self.result.rows = [
            self._row(endpoint, case)
            for endpoint in self.result.endpoints
            for case in self._cases()
            if self._rounds[endpoint.name, case]
        ]
        output.save(self.result, self._out)
        self._saved_at = time.monotonic()

    def _row(self, endpoint: Endpoint, case: BenchCase) -> BenchRow:
        rounds = self._rounds[endpoint.name, case]
        shortest = dataclasses.replace(case, length=self._lengths(case.workload)[0])
        timed = _timed(rounds)
        busy_s = sum(max((s.completion_s for s in own if s.failure or not s.loops), default=0) for own in rounds)
        sustained, doubt = sustained_rate(_timed(self._rounds[endpoint.name, shortest]), timed)
        input_tokens = statistics.median(self._input_tokens[endpoint.name, case])
        row = BenchRow(
            **dict(summary.speed(endpoint, case.concurrency, [sample for own in rounds for sample in own])),
            workload=case.workload,
            length=case.length,
            input_length=case.input_length,
            input_tokens=input_tokens,
            sustained_tokens_per_s=sustained,
            throughput_tokens_per_s=sum(sample.tokens for sample in timed) / busy_s if timed else None,
        )
        if doubt:
            row.flags.append(doubt)
        if row.misses_length:
            row.flags.append(f"answers held {row.tokens:.0f} tokens, not {case.length}")
        if case.input_length and input_tokens > _INPUT_TOLERANCE * case.input_length:
            row.flags.append(f"prompts held {input_tokens:.0f} tokens, not {case.input_length}")
        if _hopeless(rounds) and row.requests < self._requests(case):
            row.flags.append(f"given up after {row.requests} requests")
        return row


def _failure(body: Json, sample: Sample) -> str | None:
    fault = validity.fault(body, sample)
    return fault and f"{'cut' if fault == validity.CUT else 'invalid'}: {fault}"


def _timed(rounds: Rounds) -> list[Sample]:
    return [sample for own in rounds for sample in own if sample.timed]


def _hopeless(rounds: Rounds) -> bool:
    """An invalid answer is the model's failure, not the endpoint's, and is no reason to stop."""
    recent = [sample for own in rounds[-_MAX_FAILED_ROUNDS:] for sample in own]
    return len(rounds) >= _MAX_FAILED_ROUNDS and all(sample.failure and not sample.tokens for sample in recent)


def _shown(row: BenchRow) -> dict[str, str]:
    return {
        "Workload": row.workload,
        "Input": str(row.input_length or tables.MISSING),
        "Length": str(row.length or tables.MISSING),
        "At once": str(row.concurrency),
        "Timed": f"{row.samples}/{row.requests}",
        "First answer, s": tables.both(row.first_answer_s),
        "Complete, s": tables.both(row.completion_s),
        "End to end, tok/s": tables.both(row.tokens_per_s),
        "Sustained, tok/s": tables.figure(row.sustained_tokens_per_s),
        "Total, tok/s": tables.figure(row.throughput_tokens_per_s),
        "Longest stall, s": tables.figure(row.longest_stall_s),
        "Cost a task": tables.figure(row.cost_per_task),
    }
