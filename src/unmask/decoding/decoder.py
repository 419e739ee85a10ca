"""What the engine needs from a way of decoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unmask.backends.interface import Pick, Readout, Segment
from unmask.errors import UnmaskError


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

    def __init__(self, prompt: Sequence[int], max_tokens: int) -> None:
        self.tokens = list(prompt)  # the prompt, then what is settled
        self.cached = 0  # slots whose keys and values are final
        self.end = len(prompt) + max_tokens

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
        """Appends to `tokens` whatever the planned segment's readout settles."""


def token_of(pick: Pick) -> int:
    if pick.token < 0:
        raise UnmaskError("The model's logits are not finite; check its weights, or try --weights float32.")
    return pick.token
