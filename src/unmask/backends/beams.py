"""For a draft model on a device, where asking the host what to try next would cost more than trying."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from unmask.backends.interface import Segment

WIDTH = 4  # branches at each depth. One row of each for four requests fills the smallest bucket


class Branch(NamedTuple):
    parent: int  # an earlier branch, or -1 for the text
    token: int
    logprob: float  # of the whole path


@runtime_checkable
class BeamSearch(Protocol):
    most_beams: int  # in one search

    def search(self, segments: Sequence[Segment], depth: int, temperature: float) -> list[list[Branch]]:
        """Runs causal segments, and writes `depth` tokens ahead of each, in the slots that follow it."""
