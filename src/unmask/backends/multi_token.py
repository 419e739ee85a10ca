"""What a drafter needs of a model's multi-token head."""

from collections.abc import Sequence
from typing import Protocol

from unmask.backends.guesses import Ranking
from unmask.backends.interface import Segment
from unmask.storage import Floats


class MultiTokenHead(Protocol):
    """A row joins a state with the token after it. Its output stands in for that token's state, and predicts the next.

    If it keeps keys and values of its own, they share the model's page numbers. Else it attends to the model's.
    """

    keeps_keys: bool

    def observe(self, segment: Segment, outputs: Floats) -> Floats:
        """Takes rows whose states are the `outputs` of the model's last layer. Returns the last row's, normed."""

    def step(self, segment: Segment, states: Floats, ranked: bool) -> tuple[Floats, Ranking]:
        """The state after each row and, if wanted, the likeliest tokens after it."""

    def copy_page(self, source: int, target: int) -> None: ...

    def empty_pages(self, pages: Sequence[int]) -> None: ...
