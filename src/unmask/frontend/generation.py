"""Turns the tokens that the engine settles into deltas, and at the end into a reply."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from unmask.backends.interface import SampledToken
from unmask.decoding.decoder import Decoder, Settled
from unmask.engine import Request
from unmask.frontend.deltas import Delta, End, ReasoningDelta, TextDelta, TokenDelta, chunk_of, merged
from unmask.frontend.frames import Frames
from unmask.frontend.interface import Notify
from unmask.frontend.thoughts import ThoughtReader
from unmask.frontend.transcript import Transcript
from unmask.reply import FinishReason, Logprob, PromptProgress, Reply, Timings, ToolCall, Usage
from unmask.request import Settings
from unmask.text.tool_calls import CallPiece

_REASONING_CUT = "The reasoning ran out of its budget, and was closed for the model."


class Generation:
    """One request in flight. The engine's thread feeds it, and one reader drains it.

    A slow reader gets fewer and larger deltas; nothing queues up for it but the answer itself.
    """

    def __init__(
        self,
        decoder: Decoder,
        transcript: Transcript,
        thoughts: ThoughtReader | None,
        notify: Notify,
        settings: Settings,
        *,
        opening: str = "",
        bytes_of: Callable[[int], bytes] | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        """The text begins with `opening`. With `bytes_of`, which spells a token, the reply has log-probabilities."""
        self._params = params = decoder.params
        reuse = params.cache_prompt and not params.score_prompt
        self.request = Request(decoder, self, reusable=len(params.prompt) if reuse else 0)
        self._transcript = transcript
        self._thoughts = thoughts
        self._notify = notify
        self._settings = settings
        self._bytes_of = bytes_of
        self._frames = Frames(params.max_tokens, opening) if settings.diffusing else None
        self._warnings = warnings
        self._lock = threading.Lock()
        self._reasoning_tokens = 0
        self._deltas: list[Delta] = [TextDelta(opening)]
        self._drained = 0
        self._prompt_unscored = params.score_prompt
        self._reports_progress = settings.return_progress
        self._outcome: Reply | BaseException | None = None

    def cancel(self) -> None:
        self.request.cancelled = True

    def drain(self) -> list[Delta]:
        with self._lock:
            if isinstance(self._outcome, BaseException):
                raise self._outcome
            news = merged(self._deltas[self._drained :])
            self._drained = len(self._deltas)
            if self._frames and (frame := self._frames.take(self._transcript, last=self._outcome is not None)):
                news.append(frame)
            return [*news, End(self._outcome)] if self._outcome else news

    def planned(self) -> None:
        if self._reports_progress:
            self._report_progress()
        if self._frames and self.request.prefilled_at is not None:
            decoder = self.request.decoder
            with self._lock:
                self._frames.drafted([] if decoder.constraint.thinking else decoder.draft(), self.request.passes)
            self._notify(False)

    def settled(self, tokens: Sequence[Settled]) -> bool:
        with self._lock:
            self._score_prompt()
            # One token at a time, so that where a block happens to end changes nothing.
            for token, sample, part in tokens:
                self._deltas.append(TokenDelta([token]))
                if part == "reasoning":
                    self._think(token)
                elif part == "answer":
                    if self._thoughts:
                        self._thoughts.answer_begins()
                    self._write(*self._transcript.add(token), sample)
                if self._transcript.stopped:
                    break
        if not self._frames:  # else the next draft follows at once
            self._notify(False)
        return self._transcript.stopped

    def ended(self, request: Request, error: BaseException | None) -> None:
        with self._lock:
            try:
                self._outcome = error or self._reply()
            except Exception as failure:  # nothing else would ever wake the reader
                self._outcome = failure
        self._notify(True)

    def _report_progress(self) -> None:
        request = self.request
        total = len(self._params.prompt)
        self._reports_progress = request.prefilled_at is None
        processed = min(request.decoder.cached, total) if self._reports_progress else total
        elapsed = time.perf_counter() - (request.started_at or request.submitted_at)
        with self._lock:
            self._deltas.append(PromptProgress(total, request.reused, processed, round(1000 * elapsed, 1)))
        self._notify(False)

    def _think(self, token: int) -> None:
        assert self._thoughts is not None
        self._reasoning_tokens += 1
        text = self._thoughts.add(token)
        if self._settings.include_reasoning:
            self._deltas.append(ReasoningDelta(text))

    def _write(self, text: str, pieces: Sequence[CallPiece], sample: SampledToken | None) -> None:
        self._deltas.append(TextDelta(text))
        self._deltas += [ToolCall(*piece) for piece in pieces]
        if sample and self._bytes_of:
            self._deltas.append(TokenDelta(logprobs=[self._logprob(sample.token, sample.logprob, sample.top)]))
        if self._frames and sample:
            self._frames.settled(text, sample.token, math.exp(sample.logprob), self.request.passes)
        elif self._frames and text:
            self._frames.settled(text, None, None, self.request.passes)

    def _score_prompt(self) -> None:
        if not self._prompt_unscored:
            return
        self._prompt_unscored = False
        first, *rest = self._params.prompt
        scored = zip(rest, self.request.decoder.prompt_scores, strict=False)
        entries = [self._logprob(token, sample.scored, sample.top) for token, sample in scored]
        self._deltas.append(TokenDelta(prompt_logprobs=[self._logprob(first, None), *entries]))

    def _logprob(self, token: int, logprob: float | None, top: Sequence[tuple[int, float]] = ()) -> Logprob:
        assert self._bytes_of is not None
        likeliest = [self._logprob(*other) for other in top if math.isfinite(other[1])]
        return Logprob(token, self._bytes_of(token), logprob, likeliest)

    def _reply(self) -> Reply:
        self._score_prompt()
        self._write(*self._transcript.finish(whole=self.request.decoder.constraint.finished), None)
        whole = chunk_of(self._deltas)
        reasoning_end = (self._thoughts.ended or "length") if self._thoughts and self._reasoning_tokens else None
        warnings = [*self._warnings, _REASONING_CUT] if reasoning_end == "length" else self._warnings
        return Reply(
            text=whole.text,
            token_ids=whole.token_ids,
            finish_reason=self._finish_reason(called=bool(whole.tool_calls)),
            usage=Usage(len(self._params.prompt), len(whole.token_ids), self.request.reused, self._reasoning_tokens),
            timings=timings_of(self.request),
            tool_calls=whole.tool_calls,
            logprobs=whole.logprobs,
            prompt_logprobs=whole.prompt_logprobs,
            stop_sequence=self._transcript.stop_sequence,
            reasoning_content=whole.reasoning_content,
            reasoning_finish_reason=reasoning_end,
            warning=" ".join(warnings) or None,
        )

    def _finish_reason(self, called: bool) -> FinishReason:
        decoder = self.request.decoder
        if self._transcript.stopped or decoder.constraint.finished:
            return "tool_calls" if called else "stop"
        return "length" if decoder.done else "cancelled"


def timings_of(request: Request) -> Timings:
    now = time.perf_counter()
    started = request.started_at or now
    prefilled = request.prefilled_at or now
    spans = (started - request.submitted_at, prefilled - started, now - prefilled)
    return Timings(request.passes, *(round(1000 * seconds, 3) for seconds in spans))
