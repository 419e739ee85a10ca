"""What a request gets back, and how it is assembled from settled tokens."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from unmask.decoding.decoder import Decoder
from unmask.engine import Job
from unmask.text.stream import Detokeniser, StopFilter

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt, taken from the prefix cache


@dataclass(frozen=True)
class Timings:
    forward_passes: int  # of the model, after the prompt
    queue_ms: float
    prompt_ms: float
    decode_ms: float


@dataclass(frozen=True)
class Chunk:
    text: str
    token_ids: list[int]


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings

    @property
    def tokens_per_pass(self) -> float:
        """The first token comes with the prompt, so it is not counted."""
        return (len(self.token_ids) - 1) / self.timings.forward_passes if self.timings.forward_passes else 1.0


class Generation:
    """One request in flight. The engine's thread feeds it, and one reader drains it.

    A slow reader gets fewer and larger chunks; nothing queues up for it but the answer itself.
    """

    def __init__(
        self,
        decoder: Decoder,
        detokeniser: Detokeniser,
        stops: Sequence[str],
        end_tokens: Collection[int],
        reuse: bool,
        wake: Callable[[bool], None],
    ) -> None:
        """`wake` is called whenever there is something to drain, with whether it is the end."""
        self._prompt_tokens = len(decoder.tokens)
        self.job = Job(decoder, self, reusable=self._prompt_tokens if reuse else 0)
        self._detokeniser = detokeniser
        self._stops = StopFilter(stops)
        self._end_tokens = end_tokens
        self._wake = wake
        self._lock = threading.Lock()
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._drained = (0, 0)
        self._stopped = False
        self._outcome: Reply | BaseException | None = None

    def cancel(self) -> None:
        self.job.cancelled = True

    def drain(self) -> tuple[Chunk, Reply | None]:
        """What has settled since the last call, and the reply once there is one. Raises the job's error."""
        with self._lock:
            if isinstance(self._outcome, BaseException):
                raise self._outcome
            texts, tokens = self._drained
            self._drained = (len(self._texts), len(self._tokens))
            return Chunk("".join(self._texts[texts:]), self._tokens[tokens:]), self._outcome

    def settled(self, tokens: Sequence[int]) -> bool:
        with self._lock:
            # One token at a time, so that where a block happens to end changes nothing.
            for token in tokens:
                self._tokens.append(token)
                if token not in self._end_tokens:
                    self._texts.append(self._stops.add(self._detokeniser.add(token)))
                if self._stops.stopped or token in self._end_tokens:
                    self._stopped = True
                    break
        self._wake(False)
        return self._stopped

    def ended(self, job: Job, error: BaseException | None) -> None:
        with self._lock:
            self._outcome = error or self._reply()
        self._wake(True)

    def _reply(self) -> Reply:
        job, now = self.job, time.perf_counter()
        if not self._stops.stopped:
            self._texts.append(self._stops.add(self._detokeniser.finish()) + self._stops.finish())
        reason: FinishReason = "length" if len(job.decoder.tokens) >= job.decoder.end else "cancelled"
        started, prompt_read = job.started_at or now, job.prompt_read_at or now
        spans = (started - job.submitted_at, prompt_read - started, now - prompt_read)
        return Reply(
            text="".join(self._texts),
            token_ids=self._tokens,
            finish_reason="stop" if self._stopped or self._stops.stopped else reason,
            usage=Usage(self._prompt_tokens, len(self._tokens), job.reused),
            timings=Timings(job.passes, *(round(1000 * seconds, 3) for seconds in spans)),
        )
