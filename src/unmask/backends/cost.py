"""What a pass costs, so that decoders spend rows only where they pay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from unmask.families.architecture import Architecture

_MIN_ROW = 0.01  # timings can be flat by chance, but no row is free


@dataclass(frozen=True)
class PassCost:
    """Time in units of one sweep over the weights. It is fixed at the start: a request sent twice is drafted alike."""

    row: float  # the arithmetic of one row's matrix products
    slot: float  # reading one cached token
    row_slot: float  # the arithmetic of one row attending to one cached token
    timed: tuple[float, ...] = ()  # the products of 1, 2, ... rows, as measured on this machine

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        free_rows: float,
        attention: float,
        cache_bytes: float,
        timed: Sequence[float] = (),
    ) -> "PassCost":
        """`free_rows` take as long to compute as the weights take to read, unless `timed` knows better.

        `attention` and `cache_bytes` are the cost of one of attention's multiplications, and of one cached element,
        relative to a weight's.
        """
        floored = list(timed)
        for index in range(1, len(floored)):
            floored[index] = max(floored[index], floored[index - 1] + _MIN_ROW)
        row = math.sqrt(floored[-1] ** 2 - 1) / len(floored) if floored else 1 / free_rows
        weights = architecture.products_per_row
        attended = 2 * architecture.layers * architecture.heads * architecture.head_dim
        return cls(
            row=row,
            slot=cache_bytes * architecture.cached_per_token / weights,
            row_slot=attention * attended / weights * row,
            timed=tuple(floored),
        )

    def __call__(self, rows: int, context: int, sequences: int = 1) -> float:
        """The time for `rows` in all, spread over sequences that each have `context` tokens cached."""
        # Memory and arithmetic never hide each other fully, and their hypotenuse is a fair model of that.
        products = self.timed[rows - 1] if 0 < rows <= len(self.timed) else math.hypot(1, rows * self.row)
        return products + context * math.hypot(sequences * self.slot, rows * self.row_slot)
