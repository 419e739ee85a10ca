"""Sends the requests in rounds. Endpoints take turns, so that a slow spell of the network or machine hits them all."""

import asyncio
import dataclasses
import itertools
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unmask.measure import summary, tables
from unmask.measure.bench import workloads
from unmask.measure.client import Client, RequestLimits, connected
from unmask.measure.endpoint import Endpoint
from unmask.measure.local import this_machine
from unmask.measure.results import BenchResult, BenchRow
from unmask.measure.sample import Count, Sample, measure

_THINKING_ROOM = 4096  # most APIs count reasoning against max_tokens
_MAX_FAILED_ROUNDS = 3
_SAVE_EVERY_S = 5

Rounds = list[list[Sample]]


@dataclass(frozen=True)
class BenchPlan:
    workload: workloads.Workload
    lengths: Sequence[int]
    concurrency: Sequence[int]
    requests: int
    tokenizer: str
    seed: int
    limits: RequestLimits


class Bench:
    def __init__(self, endpoints: list[Endpoint], plan: BenchPlan, count: Count, out: Path, say: Callable[[str], None]):
        self._plan, self._count, self._out, self._say = plan, count, out, say
        self._rounds: dict[tuple[str, int, int], Rounds] = defaultdict(list)  # by name, concurrency and length
        self._thinking_room: dict[str, int] = {}
        self._saved_at = 0.0
        self.result = BenchResult(settings=dataclasses.asdict(plan) | {"client": this_machine()}, endpoints=endpoints)

    async def run(self) -> None:
        async with connected(self.result.endpoints, self._plan.limits) as clients:
            try:
                self._save()
                for client in clients:
                    await self._warm_up(client)
                if working := [client for client in clients if not client.endpoint.failure]:
                    for concurrency, length in itertools.product(self._plan.concurrency, self._plan.lengths):
                        self._say(f"Timing answers of {length} tokens, {concurrency} at a time")
                        await self._time(working, concurrency, length)
                self.result.complete = True
            finally:
                self._save()

    def print(self) -> None:
        for endpoint in self.result.endpoints:
            rows = [row for row in self.result.rows if row.name == endpoint.name]
            notes = tables.flag_notes((f"{row.length} tokens, {row.concurrency} at a time", row) for row in rows)
            failure = [f"! Not measured: {endpoint.failure}"] if endpoint.failure else []
            tables.print_table(f"{endpoint.name}: median (p95)", [_shown(row) for row in rows], notes + failure)

    async def _warm_up(self, client: Client) -> None:
        """Also shows whether the model reasons before it answers."""
        request = workloads.request("prose", 64, number=-1, tag=self._tag(client, "warm-up"))
        sample = measure(await client.ask(request), self._count)
        reasons = sample.reasoning_tokens or sample.usage.reasoning_tokens or not sample.tokens
        self._thinking_room[client.endpoint.name] = _THINKING_ROOM if reasons and not sample.failure else 0
        if sample.failure:
            self.result.requests.append({"name": client.endpoint.name, "warm_up": True, **sample.model_dump()})
            # A rate limit or a fault of the server's may pass, and is itself a result.
            if not sample.failure.startswith(("HTTP 429", "HTTP 5")):
                client.endpoint.failure = sample.failure

    async def _time(self, clients: Sequence[Client], concurrency: int, length: int) -> None:
        for turn, first in enumerate(range(0, self._plan.requests, concurrency)):
            for place in range(turn, turn + len(clients)):
                client = clients[place % len(clients)]
                rounds = self._rounds[client.endpoint.name, concurrency, length]
                if not _hopeless(rounds):
                    rounds.append(await self._round(client, length, range(first, first + concurrency)))
            if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
                self._save()

    async def _round(self, client: Client, length: int, numbers: range) -> list[Sample]:
        workload, name = self._plan.workload, client.endpoint.name
        requests = [
            workloads.request(
                workload, length, n, self._tag(client, length, len(numbers), n), self._thinking_room[name]
            )
            for n in numbers
        ]
        # Counting tokens waits for the round's end, or it would delay the stamps of the other streams.
        samples = [measure(recording, self._count) for recording in await asyncio.gather(*map(client.ask, requests))]
        for request, sample in zip(requests, samples, strict=True):
            if not sample.failure and (fault := workloads.fault(workload, length, sample)):
                sample.failure = f"invalid: {fault}"
            about = {"name": name, "length": length, "concurrency": len(numbers), "messages": request["messages"]}
            self.result.requests.append(about | {"max_tokens": request["max_tokens"]} | sample.model_dump())
        return samples

    def _tag(self, client: Client, *place: object) -> int:
        """Every endpoint gets the same prompts, unless two share a host and so perhaps a cache."""
        sharing = [other.name for other in self.result.endpoints if other.host == client.endpoint.host]
        return random.Random(repr((self._plan.seed, sharing.index(client.endpoint.name), place))).randrange(
            10**5, 10**6
        )

    def _save(self) -> None:
        self.result.rows = [
            self._row(endpoint, concurrency, length)
            for endpoint in self.result.endpoints
            for (name, concurrency, length), rounds in self._rounds.items()
            if name == endpoint.name and rounds
        ]
        self.result.save(self._out)
        tables.write_csv(self._out.with_suffix(".csv"), [tables.flattened(row) for row in self.result.rows])
        self._saved_at = time.monotonic()

    def _row(self, endpoint: Endpoint, concurrency: int, length: int) -> BenchRow:
        rounds = self._rounds[endpoint.name, concurrency, length]
        shortest = self._rounds[endpoint.name, concurrency, self._plan.lengths[0]]
        timed, short = ([s for own in group for s in own if s.timed] for group in (rounds, shortest))
        busy_s = sum(max((s.completion_s for s in own if s.failure or not s.loops), default=0) for own in rounds)
        row = BenchRow(
            **dict(summary.speed(endpoint, concurrency, [sample for own in rounds for sample in own])),
            workload=self._plan.workload,
            length=length,
            sustained_tokens_per_s=summary.sustained_rate(short, timed),
            throughput_tokens_per_s=sum(sample.tokens for sample in timed) / busy_s if timed else None,
        )
        if row.tokens and not length / 2 <= row.tokens <= length * 2:
            row.flags.append(f"answers held {row.tokens:.0f} tokens, not {length}")
        if _hopeless(rounds) and row.requests < self._plan.requests:
            row.flags.append(f"given up after {row.requests} requests")
        return row


def _hopeless(rounds: Rounds) -> bool:
    """An invalid answer is the model's failure, not the endpoint's, and is no reason to stop."""
    recent = [sample for own in rounds[-_MAX_FAILED_ROUNDS:] for sample in own]
    return len(rounds) >= _MAX_FAILED_ROUNDS and all(sample.failure and not sample.tokens for sample in recent)


def _shown(row: BenchRow) -> dict[str, str]:
    return {
        "Length": str(row.length),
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
