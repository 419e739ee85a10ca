"""Has the model answer prompts, many at once, and records what a denoiser learns from."""

import itertools
import queue
from collections.abc import Iterator, Sequence

import numpy as np

from unmask.backends.interface import SampledToken, Segment, SegmentOutput
from unmask.backends.native.denoiser import unit_rows
from unmask.decoding.constraint import Constraint
from unmask.decoding.decoder import Budget, GenerationParams, Settled
from unmask.decoding.plain import PlainDecoder
from unmask.engine import Request
from unmask.frontend.runtime import Runtime
from unmask.text.loops import loops
from unmask.training.corpus import WrittenAnswer
from unmask.training.questions import Question

_LIKELIEST = 8
_AT_ONCE = 24  # enough to keep a CPU's arithmetic busy
_AT_ONCE_ON_A_GPU = 64


class _Recorder(PlainDecoder):
    """Plain decoding that keeps the model's states and first choices, and listens to itself.

    If the answer is given, its tokens are settled in place of the model's picks.
    """

    def __init__(self, question: Question, max_tokens: int, writer: "Writer") -> None:
        self._given = question.answer
        self.draft_prompt = question.draft_prompt
        max_tokens = min(max_tokens, len(self._given) or max_tokens)
        constraint = Constraint(writer.tokenizer.end_tokens)
        super().__init__(GenerationParams(question.prompt, max_tokens, question.sampling, constraint, top=_LIKELIEST))
        self._writer = writer
        self.states = np.empty((self.end, len(writer.hidden_layers), writer.hidden), np.float16)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        segment = super().plan(pages, budget)
        segment.hidden_layers = self._writer.hidden_layers
        return segment

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        if output.states is not None and segment.hidden_layers:
            self.states[self.cached : self.cached + len(segment.rows)] = unit_rows(output.states)
        super().take(segment, output)

    def settle(self, sample: SampledToken) -> None:
        if self._given and sample.token >= 0:
            sample = sample._replace(token=self._given[len(self.answer)])
        super().settle(sample)

    def planned(self) -> None:
        pass

    def settled(self, tokens: Sequence[Settled]) -> bool:
        return False

    def ended(self, request: Request, error: BaseException | None) -> None:
        self._writer.finished.put((request, self, error))


class Writer:
    def __init__(self, runtime: Runtime, hidden_layers: tuple[int, ...], answer_tokens: int, on_gpu: bool) -> None:
        self._runtime = runtime
        self._answer_tokens = answer_tokens
        self._at_once = _AT_ONCE_ON_A_GPU if on_gpu else _AT_ONCE
        self.tokenizer = runtime.tokenizer
        self.hidden_layers = hidden_layers
        self.hidden = runtime.checkpoint.architecture.hidden
        self.finished: queue.SimpleQueue[tuple[Request, _Recorder, BaseException | None]] = queue.SimpleQueue()

    def answers(self, questions: Iterator[Question]) -> Iterator[WrittenAnswer]:
        """Answers questions until they run out. Answers that loop, or end at once, are left out."""
        first = list(itertools.islice(questions, self._at_once))
        opening = self._prefill_opening(first)
        questions = itertools.chain(first, questions)
        running: set[Request] = set()
        try:
            while True:
                for question in itertools.islice(questions, self._at_once - len(running)):
                    running.add(self._submit(question, self._answer_tokens, opening))
                if not running:
                    return
                request, recorder = self._next_finished()
                running.remove(request)
                written = recorder.tokens[len(recorder.params.prompt) :]
                if len(written) > 1 and not loops(self.tokenizer.decode(written)):
                    yield _answer_of(recorder)
        finally:
            for request in running:
                request.cancelled = True

    def _prefill_opening(self, questions: Sequence[Question]) -> _Recorder | None:
        """Runs what the prompts share, such as the template's system message, as a prompt that the others can reuse."""
        columns = zip(*(question.prompt for question in questions), strict=False)
        shared = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
        if not shared:
            return None
        self._submit(Question(shared), 1, None)
        return self._next_finished()[1]

    def _submit(self, question: Question, max_tokens: int, opening: _Recorder | None) -> Request:
        recorder = _Recorder(question, min(max_tokens, self._runtime.context - len(question.prompt)), self)
        # A reused prefix yields no states, so only the opening is reused, whose states are known.
        reusable = 0
        if opening and list(question.prompt[: len(opening.params.prompt)]) == opening.params.prompt:
            reusable = len(opening.params.prompt) - 1
            recorder.states[:reusable] = opening.states[:reusable]
        request = Request(recorder, recorder, reusable=reusable)
        self._runtime.engine.submit(request)
        return request

    def _next_finished(self) -> tuple[Request, _Recorder]:
        request, recorder, error = self.finished.get()
        if error:
            raise error
        return request, recorder


def _answer_of(recorder: _Recorder) -> WrittenAnswer:
    top = np.array([settled.sample.top for settled in recorder.answer])
    return WrittenAnswer(
        prompt_length=len(recorder.tokens) - len(top),
        tokens=np.array(recorder.tokens, np.int32),
        likeliest=top[..., 0].astype(np.int32),
        probabilities=np.exp(top[..., 1]).astype(np.float32),
        states=recorder.states[: len(recorder.tokens) - 1] if recorder.states.size else None,
        draft_prompt=np.array(recorder.draft_prompt, np.int32) if recorder.draft_prompt else None,
    )
