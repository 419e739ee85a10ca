"""Follows an answer's places from pass to pass, for readers who want to watch it denoise."""

import time
from collections.abc import Sequence

from unmask.decoding.decoder import Place
from unmask.frontend.transcript import Transcript
from unmask.reply import Frame, FrameToken

MASK = "░"


class Frames:
    """Keeps only the present state, so a reader who falls behind skips frames."""

    def __init__(self, budget: int, opening: str) -> None:
        self._budget = budget
        self._began = time.perf_counter()
        self._settled = [FrameToken(opening, "given")] if opening else []
        self._given = len(self._settled)
        self._draft: Sequence[Place] = ()
        self._draft_at = 0
        self._guesses: dict[int, int] = {}  # by place, the draft's latest
        self._committed: dict[int, tuple[int, int]] = {}  # by place, a token that was fixed out of order, and when
        self._passes = self._sent = 0
        self._progress = 0.0
        self._text = ""  # of the tokens that have been sent as settled
        self._fresh = self._over = False

    def drafted(self, draft: Sequence[Place], passes: int) -> None:
        self._draft = draft
        self._draft_at = len(self._settled)
        self._passes = passes
        self._fresh = True
        for at, place in enumerate(draft, self._draft_at):
            if place.token is None:
                continue
            if not place.committed:
                self._guesses[at] = place.token
                self._committed.pop(at, None)
                continue
            before, _ = self._committed.setdefault(at, (place.token, passes))
            if before != place.token:  # revised
                self._guesses[at] = before
                self._committed[at] = (place.token, passes)

    def settled(self, text: str, token: int | None, confidence: float | None, passes: int) -> None:
        at = len(self._settled)
        self._passes = passes
        self._settled.append(self._fixed(at, text, token, confidence))
        self._guesses.pop(at, None)
        self._committed.pop(at, None)

    def take(self, transcript: Transcript, last: bool) -> Frame | None:
        """The present frame, unless it has been taken. `transcript` holds the settled tokens."""
        if self._over or not (self._fresh or last):
            return None
        first = self._sent
        self._sent = len(self._settled)
        self._fresh = False
        self._over = last
        settled = self._settled[first:]
        self._text += "".join(token.text for token in settled)
        draft = [] if last or self._draft_at != self._sent else self._shown(transcript.fork())
        fixed = self._sent - self._given + sum(token.settled_in is not None for token in draft)
        self._progress = 1.0 if last else max(self._progress, fixed / (self._budget + 1))
        text = self._text + "".join(token.text for token in draft)
        elapsed = round(1000 * (time.perf_counter() - self._began), 1)
        return Frame(text, self._progress, self._passes, elapsed, first, settled + draft)

    def _shown(self, transcript: Transcript) -> list[FrameToken]:
        """The draft, as the text that it would become: cut at a stop string, and without tool calls."""
        shown = []
        for at, place in enumerate(self._draft, self._draft_at):
            if not transcript.in_prose:
                break
            if place.token is None:
                shown.append(FrameToken(MASK, "masked", place.confidence))
            elif place.committed:
                shown.append(self._fixed(at, transcript.add(place.token)[0], place.token, place.confidence))
            else:
                shown.append(FrameToken(transcript.add(place.token)[0], "drafted", place.confidence))
        return shown

    def _fixed(self, at: int, text: str, token: int | None, confidence: float | None) -> FrameToken:
        committed, when = self._committed.get(at, (token, self._passes))
        guess = self._guesses.get(at, token) if committed == token else committed
        when = when if committed == token else self._passes
        return FrameToken(text, "settled" if token in (guess, None) else "corrected", confidence, when)
