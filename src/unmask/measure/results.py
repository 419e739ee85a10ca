"""Result files: what `bench` and `eval` write, and `rank` reads."""

import datetime
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, computed_field

from unmask.errors import UnmaskError
from unmask.measure.endpoint import Endpoint
from unmask.measure.sse import Json
from unmask.measure.timeline import StreamedCall

FORMAT_VERSION = 1

Quantity = Annotated[float, Field(ge=0, le=1e15)]
Share = Annotated[float, Field(ge=0, le=1)]


class Spread(BaseModel):
    p50: Quantity | None = None
    p95: Quantity | None = None  # the slow end: 95% of requests did at least this well


class Speed(BaseModel):
    """Of some like requests to one endpoint. Failed and looping answers are counted, but not timed."""

    name: str
    model: str | None  # as the replies name it
    system_fingerprint: str | None = None
    artifacts: list[str] = []  # each model and fingerprint that answered, if there was more than one
    concurrency: int
    requests: int
    samples: int
    failed: int
    looping: int
    setbacks: dict[str, int]
    first_answer_s: Spread
    completion_s: Spread
    tokens_per_s: Spread
    tokens: Quantity | None
    longest_stall_s: Quantity | None
    after_first_chunk_tokens_per_s: Quantity | None
    first_chunk_share: Share | None
    reasoning_tokens: float | None
    usage_ratio: float | None
    cost_per_task: float | None
    flags: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def success(self) -> float | None:
        return self._success()

    def _success(self) -> float | None:
        """Of every attempt, or retries would hide an endpoint that fails four times in ten."""
        attempts = self.requests + self.setbacks.get("retry", 0)
        return max(0, self.requests - self.failed) / attempts if attempts > 0 else None


class BenchRow(Speed):
    workload: str
    length: int | None  # asked for; a user's prompts are answered at their own
    input_length: int | None = None  # asked for
    input_tokens: Quantity | None = None  # recounted
    sustained_tokens_per_s: Quantity | None = None
    throughput_tokens_per_s: Quantity | None

    @property
    def label(self) -> str:
        return describe_case(self.workload, self.input_length, self.concurrency, self.length)

    @property
    def misses_length(self) -> bool:
        """True if its answers were under half, or over twice, the length that was asked for."""
        return bool(self.length and self.tokens and not self.length / 2 <= self.tokens <= self.length * 2)


class ScoreRow(Speed):
    task: str
    protocol: str
    score: Share | None
    interval: tuple[Share, Share] | None  # Wilson's, at 95%
    count: int  # items scored
    unscored: int  # items that a failure cut short
    same_answers: int | None = None  # items answered exactly as by the run's first endpoint
    details: dict[str, float] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cost_per_right_answer(self) -> float | None:
        return self.cost_per_task / self.score if self.cost_per_task is not None and self.score else None

    @property
    def label(self) -> str:
        return f"{self.task}, {self.concurrency} at a time"

    def _success(self) -> float | None:
        """An item that was never reached did not succeed either."""
        reached = self.count / max(1, self.count + self.unscored)
        answered = super()._success()
        return reached if answered is None else min(reached, answered)


class ItemRecord(BaseModel):
    """How one endpoint did on one item."""

    name: str
    task: str
    item: int
    id: str | None = None  # as the user's file names it
    prompt: str | None = None  # the last message of its first request
    score: Share | None = None
    reason: str = ""  # why it is wrong
    failure: str | None = None  # why it is not scored
    answers: list[str] = []
    calls: list[StreamedCall] = []
    completion_s: Quantity | None = None


class _RunResult(BaseModel):
    version: int = FORMAT_VERSION
    # It begins with a letter, since a spreadsheet would take 12e45678 for a number.
    run: str = Field(default_factory=lambda: f"r{uuid.uuid4().hex[:8]}")
    date: datetime.datetime = Field(default_factory=lambda: datetime.datetime.now(datetime.UTC).replace(microsecond=0))
    complete: bool = False
    settings: Json
    endpoints: list[Endpoint]


class BenchResult(_RunResult):
    format: Literal["unmask-bench"] = "unmask-bench"
    rows: list[BenchRow] = []
    requests: list[Json] = []


class EvalResult(_RunResult):
    format: Literal["unmask-eval"] = "unmask-eval"
    rows: list[ScoreRow] = []
    items: list[ItemRecord] = []


Result = Annotated[BenchResult | EvalResult, Field(discriminator="format")]


def describe_case(workload: str, input_length: int | None, concurrency: int, length: int | None) -> str:
    parts = [workload]
    if input_length:
        parts.append(f"{input_length} tokens in")
    if length:
        parts.append(f"{length} tokens")
    return ", ".join([*parts, f"{concurrency} at a time"])


def parse_result(text: str, path: Path) -> Result:
    remedy = "name a file from `unmask bench` or `unmask eval`, or a CSV"
    try:
        data = json.loads(text)
        json.dumps(data, ensure_ascii=False).encode()  # half of a surrogate pair could not be shown
    except (ValueError, RecursionError) as error:
        raise UnmaskError(f"{path} is not valid JSON ({error}); {remedy}.") from error
    if not isinstance(data, dict) or not {"format", "version", "run", "date"} <= data.keys():
        raise UnmaskError(f"{path} is not a result file; {remedy}.")
    if data["version"] not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise UnmaskError(f"{path} is of format version {data['version']!r:.20}, not {FORMAT_VERSION}; update unmask.")
    try:
        return TypeAdapter(Result).validate_python(data)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"][1:])) or "format"
        raise UnmaskError(f"{place!r} in {path} is invalid ({fault['msg']!r:.100}); {remedy}.") from error
