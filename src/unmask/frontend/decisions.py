"""Answers typed questions about a state, from how likely the model finds each label as its answer."""

import json
from collections.abc import Sequence

import numpy as np

from unmask.cancellation import check_cancelled
from unmask.constraints.reasoning import reasoning_for
from unmask.decoding.decoder import GenerationParams, Settled
from unmask.decoding.scoring import MAX_ENDING, Fork, ScoringDecoder, shared_length
from unmask.engine import Request
from unmask.errors import ContextLengthError, RequestError
from unmask.frontend.deltas import Delta, End
from unmask.frontend.generation import timings_of
from unmask.frontend.interface import Notify, Running
from unmask.frontend.runtime import Runtime
from unmask.reply import Decision, Reply, Usage
from unmask.request.decisions import ChoiceQuestion, DecisionRequest, Described, NoulQuestion, Question


def can_decide(runtime: Runtime) -> bool:
    return "plain" in runtime.decodings and runtime.tokenizer.template.exists


class PreparedDecisions:
    def __init__(self, runtime: Runtime, request: DecisionRequest) -> None:
        if not can_decide(runtime):
            message = f"Decisions need a chat model that reads left to right, and {runtime.checkpoint.name} is none."
            raise RequestError(message, "model", "unsupported_model")
        self._runtime = runtime
        self._request = request
        state = _text(request.state)
        self._forks = [_fork(runtime, state, name, own) for name, own in request.questions.items()]

    def start(self, notify: Notify) -> Running:
        prompts = [fork.prompt for fork in self._forks]
        params = GenerationParams(
            prompt=prompts[0][: max(1, shared_length(prompts))],
            max_tokens=0,
            cache_scope=self._request.cache_salt,
            cache_prompt=self._request.cache_prompt,
        )
        deciding = _Deciding(self._request, params, self._forks, notify)
        self._runtime.engine.submit(deciding.request)
        return deciding


class _Deciding:
    """The engine's listener, and the one delta that comes of it."""

    def __init__(self, asked: DecisionRequest, params: GenerationParams, forks: Sequence[Fork], notify: Notify) -> None:
        self._questions = asked.questions
        self._decoder = ScoringDecoder(params, forks)
        self._notify = notify
        self._read = len(params.prompt) + sum(len(fork.prompt) - len(params.prompt) for fork in forks)
        self._outcome: Reply | BaseException | None = None
        self.request = Request(self._decoder, self, reusable=len(params.prompt) if params.cache_prompt else 0)

    def drain(self) -> list[Delta]:
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return [End(self._outcome)] if self._outcome else []

    def cancel(self) -> None:
        self.request.cancelled = True

    def planned(self) -> None:
        pass

    def settled(self, tokens: Sequence[Settled]) -> bool:
        return False

    def ended(self, request: Request, error: BaseException | None) -> None:
        self._outcome = error or self._reply()
        self._notify(True)

    def _reply(self) -> Reply:
        usage = Usage(self._read, 0, self.request.reused)
        if not self._decoder.done:
            return Reply("", [], "cancelled", usage, timings_of(self.request))
        scored = zip(self._questions.items(), self._decoder.scores, strict=True)
        decisions = {name: _decision(question, scores) for (name, question), scores in scored}
        return Reply("", [], "stop", usage, timings_of(self.request), decisions=decisions)


def _text(described: Described) -> str:
    return described if isinstance(described, str) else json.dumps(described, ensure_ascii=False)


def _options(question: Question) -> dict[str, Described | None]:
    """Each label with its meaning. A choice's are sorted, so that the order in which they came decides nothing."""
    if isinstance(question, NoulQuestion):
        return {"yes": question.criteria.true, "no": question.criteria.false}
    if isinstance(question, ChoiceQuestion):
        return dict(sorted(question.criteria.items()))
    return {str(level): meaning for level, meaning in enumerate(question.criteria)}


def _fork(runtime: Runtime, state: str, name: str, question: Question) -> Fork:
    """The answer is begun as JSON. Its closing quote tells a label from a longer one that starts alike."""
    check_cancelled()
    options = _options(question)
    listed = "\n".join(f"- {label}: {_text(own)}" if own else f"- {label}" for label, own in options.items())
    content = (
        f"{state}\n\nQuestion: {_text(question.instructions or name)}\n{listed}\nAnswer with one of these, in JSON."
    )
    tokenizer = runtime.tokenizer
    try:
        prompt = runtime.encode_chat([{"role": "user", "content": content}], enable_thinking=False)
    except ContextLengthError as error:
        raise ContextLengthError(error.tokens, error.context, "state") from None
    if (reasoning := reasoning_for(tokenizer, prompt, "instant")) and reasoning.opening is None:
        prompt += reasoning.bridge  # the template has opened a thought

    answers = [tokenizer.encode_text(json.dumps({"answer": label}, ensure_ascii=False)) for label in options]
    alike = shared_length([answer[:-1] for answer in answers])
    longest = max(map(len, answers))
    if longest - alike > MAX_ENDING:
        message = f"A label in questions.{name:.60} passes {MAX_ENDING - 2} tokens; move some to its description."
        raise RequestError(message, "questions")
    if len(prompt) + longest > runtime.context:
        raise ContextLengthError(len(prompt) + longest, runtime.context, "state")
    return Fork(prompt + answers[0][:alike], [answer[alike:] for answer in answers])


def _decision(question: Question, scores: Sequence[float]) -> Decision:
    weights = np.exp(np.subtract(scores, max(scores)))
    return Decision(question.type, dict(zip(_options(question), (weights / weights.sum()).tolist(), strict=True)))
