"""Result files: what `bench` and `eval` write, and `rank` reads."""

import datetime
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from unmask.errors import UnmaskError
from unmask.measure.endpoint import Endpoint
from unmask.measure.sse import Json
from unmask.storage import replacing

FORMAT_VERSION = 1

Amount = Annotated[float, Field(ge=0, le=1e15)]
Share = Annotated[float, Field(ge=0, le=1)]


class Spread(BaseModel):
    p50: Amount | None = None
    p95: Amount | None = None  # the slow end: 95% of requests did at least this well


class Speed(BaseModel):
    """Of some like requests to one endpoint. Failed and looping answers are counted, but not timed."""

    name: str
    model: str | None
    concurrency: int
    requests: int
    samples: int
    failed: int
    looping: int
    setbacks: dict[str, int]
    first_answer_s: Spread
    completion_s: Spread
    tokens_per_s: Spread
    tokens: Amount | None
    longest_stall_s: Amount | None
    after_first_chunk_tokens_per_s: Amount | None
    first_chunk_share: Share | None
    reasoning_tokens: float | None
    usage_ratio: float | None
    cost_per_task: float | None
    flags: list[str]


class BenchRow(Speed):
    workload: str
    length: int
    sustained_tokens_per_s: Amount | None = None
    throughput_tokens_per_s: Amount | None


class ScoreRow(Speed):
    task: str
    protocol: str
    score: Share | None
    interval: tuple[Share, Share] | None  # Wilson's, at 95%
    count: int  # items scored
    unscored: int  # items that a failure cut short
    same_answers: int | None = None  # items answered exactly as by the run's first endpoint
    details: dict[str, float] = {}


class _Result(BaseModel):
    version: int = FORMAT_VERSION
    run: str = Field(default_factory=lambda: uuid.uuid4().hex[:8])
    date: datetime.datetime = Field(default_factory=lambda: datetime.datetime.now(datetime.UTC).replace(microsecond=0))
    complete: bool = False
    settings: Json
    endpoints: list[Endpoint]

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(json.dumps(self.model_dump(mode="json"), indent=1).encode() + b"\n")


class BenchResult(_Result):
    format: Literal["unmask-bench"] = "unmask-bench"
    rows: list[BenchRow] = []
    requests: list[Json] = []


class EvalResult(_Result):
    format: Literal["unmask-eval"] = "unmask-eval"
    rows: list[ScoreRow] = []
    items: list[Json] = []


Result = Annotated[BenchResult | EvalResult, Field(discriminator="format")]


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
