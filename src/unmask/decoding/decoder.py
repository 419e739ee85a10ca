"""What the engine needs from a way of decoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from unmask.backends.interface import Image, Pick, Readout, Sampling, Segment
from unmask.decoding.constraint import Guide
from unmask.errors import UnmaskError


@dataclass(frozen=True)
class Task:
    """One answer to be written."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    guide: Guide = field(default_factory=Guide)
    end_tokens: Collection[int] = ()  # for a canvas to look ahead by; the guide says when the text has ended
    top: int = 0  # how many of the likeliest tokens each pick lists
    prediction: Sequence[int] = ()  # what the answer is expected to resemble
    score_prompt: bool = False
    context: int = 1 << 30  # no row may lie past it
    images: Sequence[Image] = ()
    given: Collection[str] = ()  # the settings that the request named; a family may have its own defaults for the rest


class Settled(NamedTuple):
    token: int
    pick: Pick
    part: Literal["reasoning", "answer", "end"]


class Place(NamedTuple):
    """A position after the settled text, as it stands."""

    token: int | None  # None is a mask
    confidence: float | None = None
    committed: bool = False  # fixed out of order, rather than guessed


@dataclass(frozen=True, slots=True)
class Budget:
    """What a decoder may spend on one step."""

    rows: int  # a limit for prompt slices and drafts
    time: Callable[[int], float]  # of the whole pass, if each request that is answering takes this many rows


class Decoder(ABC):
    """One request's tokens, and how far the cache has caught up with them.

    The engine may lower `cached` between steps, when it takes pages away, or raise it over a reused prefix.
    """

    # Requests share cached prefixes only with their own kind. None shares with nobody.
    cache_kind: str | None = None

    def __init__(self, task: Task) -> None:
        self.task = task
        self.guide = task.guide  # for the next token
        self.tokens = list(task.prompt)  # the prompt, then what is settled
        self.answer: list[Settled] = []
        self.prompt_picks: list[Pick] = []  # if the task wants them: the scores of the prompt's second token onwards
        self.cached = 0  # slots whose keys and values are final
        self.end = len(task.prompt) + task.max_tokens

    @property
    def done(self) -> bool:
        return self.guide.finished or len(self.tokens) >= self.end

    @property
    def cache_keys(self) -> Sequence[int]:
        """What decides each slot's keys and values, given the slots before it."""
        return self.tokens

    @property
    def least_rows(self) -> int:
        """Rows that the next step takes while answering, whatever its budget."""
        return 1

    @property
    @abstractmethod
    def unread(self) -> int:
        """Rows of prompt that must still be read. Zero while answering."""

    @abstractmethod
    def slots_needed(self, rows: int) -> int:
        """How many slots must have pages before a step with this many rows is planned."""

    @abstractmethod
    def plan(self, pages: Sequence[int], budget: Budget) -> Segment: ...

    @abstractmethod
    def take(self, segment: Segment, readout: Readout) -> None:
        """Settles whatever the planned segment's readout decides."""

    def warnings(self) -> list[str]:
        """About settings that the request named, and that this way of decoding cannot apply."""
        return []

    def draft(self) -> Sequence[Place]:
        """The places after the settled text, once a step has been planned."""
        return ()

    def settle(self, pick: Pick) -> None:
        """Appends a token that the guide allows. Past the end of the text or of the budget, it does nothing."""
        if self.done:
            return
        token, before = token_of(pick), self.guide
        self.guide = before.after(token)
        self.tokens.append(token)
        if before.is_thought(token):
            self.answer.append(Settled(token, pick, "reasoning"))
        else:
            self.answer.append(Settled(token, pick, "end" if self.guide.finished else "answer"))

    def settle_forced(self) -> None:
        """Tokens that have no alternative need no pass."""
        while not self.done and (token := self.guide.forced()) is not None:
            self.settle(Pick(token, 0.0, 0.0, [(token, 0.0)][: self.task.top]))


def token_of(pick: Pick) -> int:
    if pick.token < 0:
        raise UnmaskError("The model's logits are not finite; check its weights, or try --weights float32.")
    return pick.token
