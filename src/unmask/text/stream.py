"""Turns tokens into text that is final as soon as it is returned."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4
_MAX_HELD_TOKENS = 16  # no character takes this many, so by then the bytes are broken for good


class Detokeniser:
    """A token's text can depend on its neighbours, so each is decoded together with those before it."""

    def __init__(self, decode: Callable[[Sequence[int]], str], preceding: Sequence[int] = ()) -> None:
        self._decode = decode
        # Where bytes are a fallback, as in Llama 2, half a character garbles every byte token that follows it.
        tails = [list(preceding[-count:]) for count in range(_CONTEXT_TOKENS, 0, -1)]
        self._context = next((tail for tail in tails if not decode(tail).startswith(_REPLACEMENT)), tails[0])
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held = [*self._held, token]  # a new list, so that a shallow copy is independent
        text = self._held_text()
        if text.endswith(_REPLACEMENT) and len(self._held) < _MAX_HELD_TOKENS:
            return ""
        if text:
            self._context = self._held
        self._held = []
        return text

    def finish(self) -> str:
        text = self._held_text() if self._held else ""
        self._held = []
        return text

    def _held_text(self) -> str:
        return self._decode(self._context + self._held)[len(self._decode(self._context)) :]


class StopFilter:
    """Cuts text just before a stop string, and holds back whatever could still become one."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._held = ""
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def add(self, text: str) -> str:
        text = self._held + text
        # The stop that is complete first wins, so the result does not depend on how the text was cut into tokens.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.found = text[start:end]
            self._held = ""
            return text[: end if self._keeps_stop else start]
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        return self._held


def start_of_partial(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
