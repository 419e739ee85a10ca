"""Assembles a reply from the tokens that the engine settles."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from unmask.backends.interface import SampledToken
from unmask.decoding.decoder import Decoder, Settled
from unmask.engine import Request
from unmask.frontend.frames import Frames
from unmask.frontend.transcript import Transcript
from unmask.reply import Chunk, FinishReason, Logprob, Reply, Timings, ToolCall, Usage, Wake
from unmask.text.tool_calls import CallPiece


class Generation:
    """One request in flight. The engine's thread feeds it, and one reader drains it.

    A slow reader gets fewer and larger chunks; nothing queues up for it but the answer itself.
    """

    def __init__(
        self,
        decoder: Decoder,
        transcript: Transcript,
        wake: Wake,
        *,
        reuse: bool,
        opening: str = "",
        bytes_of: Callable[[int], bytes] | None = None,
        diffusing: bool = False,
        warning: str | None = None,
    ) -> None:
        """The text begins with `opening`. With `bytes_of`, which spells a token, the reply has log-probabilities."""
        self._params = params = decoder.params
        self.request = Request(decoder, self, reusable=len(params.prompt) if reuse and not params.score_prompt else 0)
        self._transcript = transcript
        self._wake = wake
        self._bytes_of = bytes_of
        self._frames = Frames(params.max_tokens, opening) if diffusing else None
        self._warning = warning
        self._lock = threading.Lock()
        self.thoughts: list[int] = []
        self._tokens: list[int] = []
        self._texts = [opening]
        self._calls: list[ToolCall] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self._drained = [0] * 5
        self._outcome: Reply | BaseException | None = None

    def cancel(self) -> None:
        self.request.cancelled = True

    def drain(self) -> tuple[Chunk, Reply | None]:
        with self._lock:
            if isinstance(reply := self._outcome, BaseException):
                raise reply
            texts, tokens, calls, logprobs, scores = self._drained
            chunk = Chunk(
                "".join(self._texts[texts:]),
                self._tokens[tokens:],
                _joined(self._calls[calls:]),
                self._logprobs[logprobs:],
                self._prompt_logprobs[scores:],
                self._frames.take(self._transcript, last=reply is not None) if self._frames else None,
            )
            parts = (self._texts, self._tokens, self._calls, self._logprobs, self._prompt_logprobs)
            self._drained = [len(part) for part in parts]
            return chunk, reply

    def planned(self) -> None:
        if self._frames and self.request.prefilled_at is not None:
            decoder = self.request.decoder
            with self._lock:
                self._frames.drafted([] if decoder.constraint.thinking else decoder.draft(), self.request.passes)
            self._wake(False)

    def settled(self, tokens: Sequence[Settled]) -> bool:
        with self._lock:
            self._score_prompt()
            # One token at a time, so that where a block happens to end changes nothing.
            for token, sample, part in tokens:
                self._tokens.append(token)
                if part == "reasoning":
                    self.thoughts.append(token)
                elif part == "answer":
                    self._write(*self._transcript.add(token), sample)
                if self._transcript.stopped:
                    break
        if not self._frames:  # else the next draft follows at once
            self._wake(False)
        return self._transcript.stopped

    def ended(self, request: Request, error: BaseException | None) -> None:
        with self._lock:
            try:
                self._outcome = error or self._reply()
            except Exception as failure:  # nothing else would ever wake the reader
                self._outcome = failure
        self._wake(True)

    def _write(self, text: str, pieces: Sequence[CallPiece], sample: SampledToken | None) -> None:
        self._texts.append(text)
        self._calls += [ToolCall(*piece) for piece in pieces]
        if sample and self._bytes_of:
            self._logprobs.append(self._logprob(sample.token, sample.logprob, sample.top))
        if self._frames and (sample or text):
            self._frames.settled(
                text, sample and sample.token, sample and math.exp(sample.logprob), self.request.passes
            )

    def _score_prompt(self) -> None:
        if self._params.score_prompt and not self._prompt_logprobs:
            first, *rest = self._params.prompt
            scored = zip(rest, self.request.decoder.prompt_scores, strict=False)
            self._prompt_logprobs = [
                self._logprob(first, None),
                *(self._logprob(t, p.scored, p.top) for t, p in scored),
            ]

    def _logprob(self, token: int, logprob: float | None, top: Sequence[tuple[int, float]] = ()) -> Logprob:
        assert self._bytes_of is not None
        likeliest = [self._logprob(*other) for other in top if math.isfinite(other[1])]
        return Logprob(token, self._bytes_of(token), logprob, likeliest)

    def _reply(self) -> Reply:
        request, now = self.request, time.perf_counter()
        self._score_prompt()
        self._write(*self._transcript.finish(whole=request.decoder.constraint.finished), None)
        calls = _joined(self._calls)
        reason: FinishReason = "length" if request.decoder.done else "cancelled"
        if self._transcript.stopped or request.decoder.constraint.finished:
            reason = "tool_calls" if calls else "stop"
        started, prompt_read = request.started_at or now, request.prefilled_at or now
        spans = (started - request.submitted_at, prompt_read - started, now - prompt_read)
        return Reply(
            text="".join(self._texts),
            token_ids=self._tokens,
            finish_reason=reason,
            usage=Usage(len(self._params.prompt), len(self._tokens), request.reused, len(self.thoughts)),
            timings=Timings(request.passes, *(round(1000 * seconds, 3) for seconds in spans)),
            tool_calls=calls,
            logprobs=self._logprobs,
            prompt_logprobs=self._prompt_logprobs,
            warning=self._warning,
        )


def _joined(pieces: Sequence[ToolCall]) -> list[ToolCall]:
    """One piece for each call."""
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        ToolCall(index, own[0].id, own[0].name, "".join(piece.arguments for piece in own))
        for index, own in by_index.items()
    ]
