"""What a request gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from unmask.errors import UnmaskError

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
ReasoningEnd = Literal["stop", "length"]  # the model closed it, or its budget did


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt, taken from the prefix cache
    reasoning_tokens: int = 0  # of the completion


@dataclass(frozen=True)
class Timings:
    forward_passes: int  # of the model, after the prompt
    queue_ms: float
    prompt_ms: float
    decode_ms: float


@dataclass(frozen=True)
class ToolCall:
    """In a chunk it is a piece of a call: the first has the id and the name, and the arguments add up."""

    index: int
    id: str
    name: str
    arguments: str  # JSON, or a custom tool's input
    type: Literal["function", "custom"] = "function"


@dataclass(frozen=True)
class Logprob:
    token_id: int
    bytes: bytes
    logprob: float | None  # a prompt's first token has none
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class FrameToken:
    text: str
    state: Literal["given", "masked", "drafted", "settled", "corrected"]  # the last: settled against the draft's guess
    confidence: float | None = None
    settled_in: int | None = None  # the pass; 0 is the prompt's


@dataclass(frozen=True)
class Frame:
    """The answer as it stands: settled text, then the draft."""

    text: str
    progress: float  # the share of the token budget that is settled, and 1 at the end
    passes: int
    elapsed_ms: float
    first: int  # tokens before this one are as in earlier frames
    tokens: Sequence[FrameToken]


@dataclass(frozen=True)
class PromptProgress:
    """How far the prompt has been read, in tokens. The names are llama.cpp's."""

    total: int
    cache: int
    processed: int  # the cached ones included
    time_ms: float


@dataclass(frozen=True)
class Chunk:
    """It holds reasoning or answer, never both."""

    text: str
    token_ids: list[int]
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()
    frame: Frame | None = None
    index: int = 0  # which of `n` answers
    reasoning_content: str = ""
    prompt_progress: PromptProgress | None = None

    def __bool__(self) -> bool:
        answer = self.text or self.token_ids or self.tool_calls or self.frame
        return bool(answer or self.reasoning_content or self.prompt_logprobs or self.prompt_progress)


@dataclass(frozen=True)
class Decision:
    """The labels are "yes" and "no" for a `noul`, and the levels "0", "1", ... for a `score`."""

    type: Literal["noul", "choice", "score"]
    probabilities: Mapping[str, float]

    @property
    def choice(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)

    @property
    def confidence(self) -> float:
        return self.probabilities[self.choice]

    @property
    def score(self) -> float | None:
        """The expected level."""
        if self.type != "score":
            return None
        return sum(int(level) * probability for level, probability in self.probabilities.items())


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()
    blanks: Sequence[str] = ()  # what `fill` put in each
    decisions: Mapping[str, Decision] = field(default_factory=dict)  # `decide`'s, by the question's name
    stop_sequence: str | None = None  # the `stop` that ended it
    reasoning_content: str = ""
    reasoning_finish_reason: ReasoningEnd | None = None
    reasoning_summary: str | None = None
    warning: str | None = None  # what was asked for but not applied as asked
    others: Sequence["Reply"] = ()  # the rest of `n` answers
    response_class: Any = field(default=None, repr=False, compare=False)  # the pydantic class that was its format

    @cached_property
    def parsed(self) -> Any:
        """The answer as an instance of that class. None if there was no class, or the model called a tool instead."""
        if self.response_class is None or self.tool_calls:
            return None
        if self.finish_reason != "stop":
            raise UnmaskError(
                f"The answer was cut short ({self.finish_reason}), so it is not whole JSON; raise max_tokens."
            )
        return self.response_class.model_validate_json(self.text)

    @property
    def tokens_per_pass(self) -> float:
        """The first token comes with the prompt, so it is not counted."""
        passes = self.timings.forward_passes
        return max(len(self.token_ids) - 1, 0) / passes if passes else 1.0
