"""Logit bias, penalties for tokens that have been used, and a least length."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from unmask.backends.interface import LogitsRequest
from unmask.decoding.constraint import FINISHED, Constraint
from unmask.request import Settings


def penalised(constraint: Constraint, settings: Settings, prompt: Sequence[int]) -> Constraint:
    """As OpenAI's, presence and frequency count the answer; as transformers', repetition counts the prompt too."""
    repeats = settings.repetition_penalty != 1
    if not (settings.logit_bias or settings.presence_penalty or settings.frequency_penalty or repeats):
        return constraint
    return _Penalised(constraint, settings, {}, tuple(dict.fromkeys(prompt)) if repeats else None)


@dataclass(eq=False)
class _Penalised(Constraint):
    inner: Constraint
    settings: Settings
    penalties: Mapping[int, float]
    repeated: tuple[int, ...] | None

    def __post_init__(self) -> None:
        self.thinking = self.inner.thinking

    def allows(self, token: int) -> bool:
        return self.inner.allows(token)

    def after(self, token: int) -> Constraint:
        if (inner := self.inner.after(token)).finished:
            return FINISHED
        penalties = self.penalties
        repeated = self.repeated
        if self.settings.presence_penalty or self.settings.frequency_penalty:
            penalty = penalties.get(token, -self.settings.presence_penalty) - self.settings.frequency_penalty
            penalties = {**penalties, token: penalty}
        if repeated is not None and token not in repeated:
            repeated = (*repeated, token)
        return replace(self, inner=inner, penalties=penalties, repeated=repeated)

    def forced(self) -> int | None:
        return self.inner.forced()

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        wanted = self.inner.apply(wanted)
        bias = dict(self.penalties)
        for token, extra in (*self.settings.logit_bias.items(), *(wanted.bias or {}).items()):
            bias[token] = bias.get(token, 0) + extra
        return wanted._replace(bias=bias, repeated=self.repeated or ())

    def is_thought(self, token: int) -> bool:
        return self.inner.is_thought(token)


def not_ending_before(count: int, ends: Collection[int], constraint: Constraint) -> Constraint:
    # A bias rather than a mask, since a grammar may allow nothing else.
    return _NotEnding(constraint, count, dict.fromkeys(ends, -1e4)) if count else constraint


@dataclass(eq=False)
class _NotEnding(Constraint):
    inner: Constraint
    left: int
    bias: Mapping[int, float]

    def allows(self, token: int) -> bool:
        return self.inner.allows(token)

    def after(self, token: int) -> Constraint:
        inner = self.inner.after(token)
        return inner if inner.finished or self.left == 1 else _NotEnding(inner, self.left - 1, self.bias)

    def forced(self) -> int | None:
        return self.inner.forced()

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        wanted = self.inner.apply(wanted)
        return wanted._replace(bias={**(wanted.bias or {}), **self.bias})
