"""What a pass costs, so that decoders spend rows only where they pay."""

import math
from dataclasses import dataclass

from unmask.families.architecture import Architecture


@dataclass(frozen=True)
class PassCost:
    """Time in units of one sweep over the weights.

    It is a model, not a running measurement, so that the same request always takes the same passes.
    """

    row: float  # the arithmetic of one row's matrix products
    slot: float  # reading one cached token
    row_slot: float  # the arithmetic of one row attending to one cached token

    @classmethod
    def of(cls, architecture: Architecture, free_rows: float, attention: float, cache_bytes: float) -> "PassCost":
        """`free_rows` take as long to compute as the weights take to read. `attention` and `cache_bytes` are
        the cost of one of attention's multiplications, and of one cached element, relative to a weight's."""
        weights = architecture.products_per_row
        attended = 2 * architecture.layers * architecture.heads * architecture.head_dim
        return cls(
            row=1 / free_rows,
            slot=cache_bytes * architecture.cached_per_token / weights,
            row_slot=attention * attended / weights / free_rows,
        )

    def __call__(self, rows: int, context: int, sequences: int = 1) -> float:
        """The time for `rows` in all, spread over sequences that each have `context` tokens cached."""
        # Memory and arithmetic never hide each other fully. Their hypotenuse fits timings to within a tenth.
        return math.hypot(1, rows * self.row) + context * math.hypot(sequences * self.slot, rows * self.row_slot)
