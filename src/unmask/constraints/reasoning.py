"""Thinking before answering, within a budget that leaves room for the answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from unmask.backends.interface import LogitsRequest
from unmask.decoding.choose import Effort
from unmask.decoding.constraint import Constraint
from unmask.loading.tokenizer import Tokenizer


class _Markers(NamedTuple):
    opening: str
    label: str  # follows it
    closing: str
    gap: str  # follows that
    sign: str  # in a template, shows that the model was trained to think, and does not merely have the tokens


_MARKERS = (
    _Markers("<think>", "", "</think>", "\n\n", "enable_thinking"),
    _Markers("<|channel>", "thought\n", "<channel|>", "", "enable_thinking"),  # Gemma
    _Markers("[THINK]", "", "[/THINK]", "", "[THINK]"),  # Mistral
)
_TAIL_TOKENS = 4  # of a prompt, beside a label, in which a marker bears on the answer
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
    label: Sequence[int] = ()  # follows that token, and is no part of the thought
    prefill: Sequence[int] = ()  # goes at the end of the prompt
    calling: int | None = None  # opens a tool call, which models at times begin without closing their thought

    @property
    def lead(self) -> int:
        """The tokens that come before the thought itself."""
        return 0 if self.opening is None else 1 + len(self.label)

    def within(self, max_tokens: int) -> int:
        return min(self.most, max_tokens - min(max_tokens // 2, _MAX_KEPT_FOR_THE_ANSWER) - len(self.bridge))

    def constraint(self, answer: Constraint, max_tokens: int, end_tokens: Collection[int]) -> Constraint:
        barred = {token: -np.inf for token in end_tokens if token not in self.closers}
        thought = _Thought(self, answer, barred, self.within(max_tokens) - self.lead).or_bridge()
        if self.opening is None:
            return thought
        return _Undecided(self.opening, _Bridge(self.label, thought) if self.label else thought, answer)


def reasoning_for(tokenizer: Tokenizer, prompt: Sequence[int], effort: Effort | None) -> Reasoning | None:
    """The model's own way of thinking if it has one, else a scratchpad if effort is asked for."""
    for opening, label, closing, gap, sign in _MARKERS:
        if opening in tokenizer.added and closing in tokenizer.added:
            opener = tokenizer.added[opening]
            closer = tokenizer.added[closing]
            labelled = tokenizer.encode_text(label)
            tail = prompt[-_TAIL_TOKENS - len(labelled) :]
            last = next((token for token in reversed(tail) if token in (opener, closer)), None)
            own = Reasoning(_THINKING_TOKENS[effort], [closer], [closer, *tokenizer.encode_text(gap)])
            if last == opener:
                return own
            if last == closer:  # the template has switched thinking off, as it does for /no_think
                return None
            if effort is None or tokenizer.template.mentions(sign):
                return replace(own, opening=opener, label=labelled)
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

    def is_thought(self, token: int) -> bool:
        return token != self.reasoning.calling

    def after(self, token: int) -> Constraint:
        if token == self.reasoning.calling:
            return self.answer.after(token)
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
