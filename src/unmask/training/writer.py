"""Has the model answer prompts, many at once, and records what a denoiser learns from."""

import queue
from collections.abc import Iterator, Sequence

import numpy as np

from unmask.backends.interface import Readout, Sampling, Segment
from unmask.backends.native.denoiser import unit_rows
from unmask.decoding.decoder import Budget, Settled, Task
from unmask.decoding.guide import Guide
from unmask.decoding.plain import PlainDecoder
from unmask.engine import Job
from unmask.runtime import Runtime
from unmask.text.loops import loops
from unmask.training.corpus import Answer

ANSWER_TOKENS = 256
_LIKELIEST = 8
_AT_ONCE = 24  # enough to keep a CPU's arithmetic busy
_AT_ONCE_ON_A_GPU = 64


class _Recorder(PlainDecoder):
    """Plain decoding that keeps the model's states and first choices, and listens to itself."""

    def __init__(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling, writer: "Writer") -> None:
        super().__init__(Task(prompt, max_tokens, sampling, Guide(writer.tokenizer.end_tokens), top=_LIKELIEST))
        self._writer = writer
        self.states = np.empty((self.end, len(writer.taps), writer.hidden), np.float16)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        segment = super().plan(pages, budget)
        segment.taps = self._writer.taps
        return segment

    def take(self, segment: Segment, readout: Readout) -> None:
        assert readout.states is not None
        self.states[self.cached : self.cached + len(segment.rows)] = unit_rows(readout.states)
        super().take(segment, readout)

    def planned(self) -> None:
        pass

    def settled(self, tokens: Sequence[Settled]) -> bool:
        return False

    def ended(self, job: Job, error: BaseException | None) -> None:
        self._writer.finished.put((job, self, error))


class Writer:
    def __init__(self, runtime: Runtime, taps: tuple[int, ...], on_gpu: bool) -> None:
        self._runtime = runtime
        self._at_once = _AT_ONCE_ON_A_GPU if on_gpu else _AT_ONCE
        self.tokenizer = runtime.tokenizer
        self.taps = taps
        self.hidden = runtime.checkpoint.architecture.hidden
        self.finished: queue.SimpleQueue[tuple[Job, _Recorder, BaseException | None]] = queue.SimpleQueue()

    def answers(self, prompts: Iterator[tuple[list[int], Sampling]]) -> Iterator[Answer]:
        """Answers prompts until they run out. Answers that loop, or end at once, are left out."""
        running: set[Job] = set()
        first: Answer | None = None
        try:
            while True:
                while len(running) < self._at_once and (prompt := next(prompts, None)):
                    running.add(self._submit(*prompt, first))
                if not running:
                    return
                job, recorder, error = self.finished.get()
                running.remove(job)
                if error:
                    raise error
                answer = _answer_of(recorder)
                first = first or answer
                written = recorder.tokens[answer.prompt_length :]
                if len(written) > 1 and not loops(self.tokenizer.decode(written)):
                    yield answer
        finally:
            for job in running:
                job.cancelled = True

    def _submit(self, prompt: Sequence[int], sampling: Sampling, known: Answer | None) -> Job:
        recorder = _Recorder(prompt, min(ANSWER_TOKENS, self._runtime.context - len(prompt)), sampling, self)
        # A reused prefix yields no states, so only the opening that is shared with a known answer is reused.
        shared = 0
        while known and shared < min(len(prompt), known.prompt_length - 1) and prompt[shared] == known.tokens[shared]:
            recorder.states[shared] = known.states[shared]
            shared += 1
        job = Job(recorder, recorder, reusable=shared)
        self._runtime.engine.submit(job)
        return job


def _answer_of(recorder: _Recorder) -> Answer:
    top = np.array([settled.pick.top for settled in recorder.answer])
    return Answer(
        prompt_length=len(recorder.tokens) - len(top),
        tokens=np.array(recorder.tokens, np.int32),
        likeliest=top[..., 0].astype(np.int32),
        chances=np.exp(top[..., 1]).astype(np.float32),
        states=recorder.states[: len(recorder.tokens) - 1],
    )
