"""Thinking before answering, within a budget that leaves room for the answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unmask.backends.interface import LogitsRequest
from unmask.decoding.choose import Effort
from unmask.decoding.constraint import Constraint
from unmask.loading.tokenizer import Tokenizer

_MARKERS = (("<think>", "</think>", "\n\n"), ("<|channel>", "<channel|>", ""))  # opening, closing, what follows it
_THINKING_TOKENS = {"instant": 0, "low": 512, "medium": 2048, "high": 8192, None: 1 << 30}
_SCRATCHPAD_TOKENS = {"low": 64, "medium": 160, "high": 512}
_MAX_KEPT_FOR_THE_ANSWER = 2048  # else half of the budget

_SCRATCHPAD_OPENING = "Let's think step by step."
_SCRATCHPAD_CLOSING = "Good. Now answer my question, without the steps."


@dataclass(frozen=True)
class Reasoning:
    most: int  # tokens of thought
    closers: Collection[int]  # with which the model itself can end it
    bridge: Sequence[int]  # from the thought to the answer
    opening: int | None = None  # if set, there is thought only if the model begins with this token
    prefill: Sequence[int] = ()  # goes at the end of the prompt

    def within(self, max_tokens: int) -> int:
        return min(self.most, max_tokens - min(max_tokens // 2, _MAX_KEPT_FOR_THE_ANSWER) - len(self.bridge))

    def constraint(self, answer: Constraint, max_tokens: int, end_tokens: Collection[int]) -> Constraint:
        barred = {token: -np.inf for token in end_tokens if token not in self.closers}
        thought = _Thought(self, answer, barred, self.within(max_tokens) - (self.opening is not None))
        return thought.or_bridge() if self.opening is None else _Undecided(self.opening, thought.or_bridge(), answer)


def reasoning_for(tokenizer: Tokenizer, prompt: Sequence[int], effort: Effort | None) -> Reasoning | None:
    """The model's own way of thinking if it has one, else a scratchpad if effort is asked for."""
    for opening, closing, gap in _MARKERS:
        if opening in tokenizer.added and closing in tokenizer.added:
            opener = tokenizer.added[opening]
            closer = tokenizer.added[closing]
            last = next((token for token in reversed(prompt[-4:]) if token in (opener, closer)), None)
            own = Reasoning(_THINKING_TOKENS[effort], [closer], [closer, *tokenizer.encode_text(gap)])
            if last == opener:
                return own
            if last == closer:  # the template has switched thinking off, as it does for /no_think
                return None
            if last is None and (effort is None or tokenizer.template.mentions("enable_thinking")):
                return replace(own, opening=opener)
    return _scratchpad(tokenizer, _SCRATCHPAD_TOKENS[effort]) if effort in _SCRATCHPAD_TOKENS else None


def _scratchpad(tokenizer: Tokenizer, most: int) -> Reasoning:
    """The model thinks aloud in a turn of its own, and is then asked for the answer."""
    bridge = tokenizer.encode_reply_to_answer(_SCRATCHPAD_CLOSING)
    return Reasoning(most, tokenizer.end_tokens, bridge, prefill=tokenizer.encode_text(_SCRATCHPAD_OPENING))


class _Thinking(Constraint):
    thinking = True

    def is_thought(self, token: int) -> bool:
        return True


@dataclass(eq=False)
class _Thought(_Thinking):
    reasoning: Reasoning
    answer: Constraint
    barred: dict[int, float]
    left: int

    def allows(self, token: int) -> bool:
        return token not in self.barred

    def after(self, token: int) -> Constraint:
        if token not in self.reasoning.closers:
            return replace(self, left=self.left - 1).or_bridge()
        bridge = _Bridge(self.reasoning.bridge, self.answer)
        return bridge.after(token) if bridge.allows(token) else bridge

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        return wanted._replace(bias=self.barred)

    def or_bridge(self) -> Constraint:
        return self if self.left > 0 else _Bridge(self.reasoning.bridge, self.answer)


@dataclass(eq=False)
class _Bridge(_Thinking):
    tokens: Sequence[int]
    answer: Constraint

    def allows(self, token: int) -> bool:
        return token == self.tokens[0]

    def after(self, token: int) -> Constraint:
        return _Bridge(self.tokens[1:], self.answer) if len(self.tokens) > 1 else self.answer

    def forced(self) -> int:
        return self.tokens[0]

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        return wanted._replace(bias={self.tokens[0]: 1e4})


@dataclass(eq=False)
class _Undecided(Constraint):
    """The first token either opens a thought or belongs to the answer."""

    opening: int
    thought: Constraint
    answer: Constraint
    thinking = True

    def allows(self, token: int) -> bool:
        return token == self.opening or self.answer.allows(token)

    def after(self, token: int) -> Constraint:
        return self.thought if token == self.opening else self.answer.after(token)

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        if (wanted := self.answer.apply(wanted)).allowed is None:
            return wanted
        allowed = wanted.allowed.copy()
        allowed[self.opening] = True
        return wanted._replace(allowed=allowed)

    def is_thought(self, token: int) -> bool:
        return token == self.opening
