"""What became of each request: the facts behind its log line and its metrics. None of them is its text."""

import logging
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import Scope

from unmask.reply import FinishReason, Reply, Timings, Usage

logger = logging.getLogger("unmask.requests")

HUNG_UP = 499  # as nginx logs it


@dataclass(frozen=True)
class Answered:
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    tokens_per_pass: float


@dataclass
class Report:
    """What a route knows and the wire may not show."""

    model: str = ""
    answers: list[Answered] = field(default_factory=list)
    failure: int | None = None  # the status of one that came after the headers had gone

    def note(self, replies: Sequence[Reply]) -> None:
        self.answers = [Answered(r.finish_reason, r.usage, r.timings, r.tokens_per_pass) for r in replies]


def report_of(scope: Scope) -> Report:
    return scope.setdefault("unmask.report", Report())


@dataclass
class LogEntry:
    id: str = field(default_factory=lambda: f"req-{uuid.uuid4().hex}")
    status: int = 0
    began: float = field(default_factory=time.perf_counter)

    def log(self, scope: Scope) -> None:
        # The raw path is still percent-encoded, so it cannot break the line.
        facts = {
            "id": self.id,
            "client": (scope.get("client") or "-")[0],
            "method": scope["method"][:16],
            "path": scope["raw_path"][:100].decode("ascii", "replace"),
            "status": self.status,
            "ms": round(1000 * (time.perf_counter() - self.began)),
        }
        if answers := report_of(scope).answers:
            facts |= {
                "model": quote(report_of(scope).model, safe="/:"),
                "queue_ms": round(answers[0].timings.queue_ms),
                "prompt": answers[0].usage.prompt_tokens,
                "cached": answers[0].usage.cached_tokens,
                "completion": sum(answer.usage.completion_tokens for answer in answers),
                "passes": sum(answer.timings.forward_passes for answer in answers),
                "finish": ",".join(dict.fromkeys(answer.finish_reason for answer in answers)),
            }
        logger.info(" ".join(f"{name}={value}" for name, value in facts.items()))
