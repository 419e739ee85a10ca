"""What a drafter needs of a model's multi-token head."""

from collections.abc import Sequence
from typing import Protocol

from unmask.backends.guesses import Ranking
from unmask.backends.interface import Backend, Row
from unmask.backends.native.backend import NativeBackend
from unmask.backends.native.multi_token import NativeHead
from unmask.loading.multi_token import HeadWeights
from unmask.storage import Floats


class MultiTokenHead(Protocol):
    """A row joins a state with the token after it. Its output stands in for that token's state, and predicts the next.

    Its keys and values share the model's page numbers.
    """

    def observe(self, pages: Sequence[int], rows: Sequence[Row], outputs: Floats) -> Floats:
        """Stores rows whose states are the `outputs` of the model's last layer. Returns the last row's, normed."""

    def step(self, pages: Sequence[int], rows: Sequence[Row], states: Floats) -> Floats:
        """The state after each row."""

    def likeliest(self, states: Floats) -> Ranking: ...

    def copy_page(self, source: int, target: int) -> None: ...

    def empty_pages(self, pages: Sequence[int]) -> None: ...


def open_head(weights: HeadWeights, backend: Backend) -> MultiTokenHead:
    """It borrows the model's embedding and head, so it runs where they are."""
    if isinstance(backend, NativeBackend):
        return NativeHead(weights, backend)
    from unmask.backends.torch.backend import TorchBackend
    from unmask.backends.torch.multi_token import TorchHead

    assert isinstance(backend, TorchBackend)
    return TorchHead(weights, backend)
