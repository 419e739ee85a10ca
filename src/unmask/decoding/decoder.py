"""What the engine needs from a way of decoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from unmask.backends.interface import Image, SampledToken, Sampling, Segment, SegmentOutput
from unmask.decoding.constraint import Constraint
from unmask.errors import UnmaskError

if TYPE_CHECKING:
    from unmask.decoding.speculative.drafter import DraftRequest
    from unmask.decoding.speculative.tree import Tree


@dataclass(frozen=True)
class GenerationParams:
    """One answer to be written."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    constraint: Constraint = field(default_factory=Constraint)
    end_tokens: Collection[int] = ()  # for a canvas to look ahead by; the constraint says when the text has ended
    top: int = 0  # how many of the likeliest tokens each pick lists
    prediction: Sequence[int] = ()  # what the answer is expected to resemble
    draft_prompt: Sequence[int] = ()  # in a draft model's template and tokens; else it reads the prompt's text
    cache_scope: str = ""  # cached prefixes are shared only within a scope
    cache_prompt: bool = True  # whether the prefix cache may keep this request's tokens
    score_prompt: bool = False
    context: int = 1 << 30  # no row may lie past it
    images: Sequence[Image] = ()
    given: Collection[str] = ()  # the settings that the request named; a family may have its own defaults for the rest


class Settled(NamedTuple):
    token: int
    sample: SampledToken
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

    def __init__(self, params: GenerationParams) -> None:
        self.params = params
        self.constraint = params.constraint  # for the next token
        self.tokens = list(params.prompt)  # the prompt, then what is settled
        self.answer: list[Settled] = []
        self.prompt_scores: list[SampledToken] = []  # if wanted, of the prompt's second token onwards
        self.cached = 0  # slots whose keys and values are final
        self.end = len(params.prompt) + params.max_tokens

    @property
    def done(self) -> bool:
        return self.constraint.finished or len(self.tokens) >= self.end

    @property
    def cache_keys(self) -> Sequence[int]:
        """What decides each slot's keys and values, given the slots before it."""
        return self.tokens

    @property
    def min_rows(self) -> int:
        """Rows that the next step takes while answering, whatever its budget."""
        return 1

    @property
    @abstractmethod
    def prefill_left(self) -> int:
        """Rows of prompt that must still be read. Zero while answering."""

    @abstractmethod
    def slots_needed(self, rows: int) -> int:
        """How many slots must have pages before a step with this many rows is planned."""

    def draft_request(self, pages: Sequence[int], budget: Budget) -> "DraftRequest | None":
        """What it asks of the engine's drafter, before each step is planned."""
        return None

    def take_draft(self, tree: "Tree") -> None:
        raise NotImplementedError

    @abstractmethod
    def plan(self, pages: Sequence[int], budget: Budget) -> Segment: ...

    @abstractmethod
    def take(self, segment: Segment, output: SegmentOutput) -> None:
        """Settles whatever the planned segment's output decides."""

    def release(self) -> None:  # noqa: B027
        """Says that the request has lost its pages, for good or for a while."""

    def warnings(self) -> list[str]:
        """About settings that the request named, and that this way of decoding cannot apply."""
        return []

    def draft(self) -> Sequence[Place]:
        """The places after the settled text, once a step has been planned."""
        return ()

    def settle(self, sample: SampledToken) -> None:
        """Appends a token that the constraint allows. Past the end of the text or of the budget, it does nothing."""
        if self.done:
            return
        token = token_of(sample)
        before = self.constraint
        self.constraint = before.after(token)
        self.tokens.append(token)
        if before.is_thought(token):
            self.answer.append(Settled(token, sample, "reasoning"))
        else:
            self.answer.append(Settled(token, sample, "end" if self.constraint.finished else "answer"))

    def settle_forced(self) -> None:
        """Tokens that have no alternative need no pass."""
        while not self.done and (token := self.constraint.forced()) is not None:
            self.settle(SampledToken(token, 0.0, 0.0, [(token, 0.0)][: self.params.top]))


def token_of(sample: SampledToken) -> int:
    if sample.token < 0:
        raise UnmaskError("The model's logits are not finite; check its weights, or try --weights float32.")
    return sample.token
