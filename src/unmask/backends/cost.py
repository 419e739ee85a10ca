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
    window: int = 0
    windowed: float = 0.0  # the share of attention that looks no further back than that
    routed: float = 0.0  # the share of a row's weights that lie in the experts that it chooses
    chosen: float = 1.0  # the share of a layer's experts that a row chooses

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
        attending = [spec for spec in architecture.specs if not spec.recurrence]
        widths = [2 * architecture.heads * architecture.heads_of(spec).head_dim for spec in attending]
        windowed = sum(width for width, spec in zip(widths, attending, strict=True) if spec.window)
        mixtures = [spec.experts for spec in architecture.specs if spec.experts]
        return cls(
            row=row,
            slot=cache_bytes * (architecture.cached_per_token + architecture.windowed_per_token) / weights,
            row_slot=attention * sum(widths) / weights * row,
            timed=tuple(floored),
            window=architecture.window,
            windowed=windowed / max(sum(widths), 1),
            routed=sum(3 * own.chosen * own.mlp * architecture.hidden for own in mixtures) / weights,
            chosen=mixtures[0].chosen / mixtures[0].count if mixtures else 1.0,
        )

    def __call__(self, rows: int, context: int, sequences: int = 1) -> float:
        """The time for `rows` in all, spread over sequences that each have `context` tokens cached."""
        products = self._products(rows)
        if self.routed and rows > 1:  # a further row mostly reads experts of its own
            sweeps = (1 - (1 - self.chosen) ** rows) / self.chosen
            products += self.routed * (sweeps * self._products(rows / sweeps) - products)
        seen = context - self.windowed * max(context - self.window, 0)
        return products + seen * math.hypot(sequences * self.slot, rows * self.row_slot)

    def _products(self, rows: float) -> float:
        if 1 <= rows <= len(self.timed):
            fewer = self.timed[math.floor(rows) - 1]
            return fewer + rows % 1 * (self.timed[math.ceil(rows) - 1] - fewer)
        # Memory and arithmetic never hide each other fully, and their hypotenuse is a fair model of that.
        return math.hypot(1, rows * self.row)
