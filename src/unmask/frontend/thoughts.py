"""Reads the text of an answer's reasoning out of its tokens."""

from unmask.constraints.reasoning import Reasoning
from unmask.reply import ReasoningEnd
from unmask.text.stream import Detokeniser


class ThoughtReader:
    """The tokens that open and close the reasoning are left out, and so is white space at either end."""

    def __init__(self, reasoning: Reasoning, max_tokens: int, detokeniser: Detokeniser) -> None:
        self._reasoning = reasoning
        self._detokeniser = detokeniser
        self._left = reasoning.within(max_tokens)
        self._lead = reasoning.lead
        self._begun = False
        self._space = ""
        self.ended: ReasoningEnd | None = None

    def add(self, token: int) -> str:
        if self.ended:
            return ""
        self._left -= 1
        if self._lead:
            self._lead -= 1
            return ""
        if self._left < 0 or token in self._reasoning.closers:
            self.ended = "length" if self._left < 0 and self._reasoning.most else "stop"
            return self._trimmed(self._detokeniser.finish())
        return self._trimmed(self._detokeniser.add(token))

    def answer_begins(self) -> None:
        self.ended = self.ended or "stop"

    def _trimmed(self, text: str) -> str:
        text = self._space + text if self._begun else text.lstrip()
        shown = text.rstrip()
        self._space = text[len(shown) :]
        self._begun |= bool(shown)
        return shown
