"""Times a model's own matrices on this machine: which schedule of the kernels is fastest, and what rows cost.

It takes a fraction of a second, so it is done at every start, and no record of it can go stale.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unmask import _core, system
from unmask._core import Schedule
from unmask.backends.native.packing import Packed, matrix_of

MIN_TIMED_BYTES = 32 << 20  # fewer stay in the CPU's caches, and say nothing of a pass
_ROWS = (1, 2, 4, 6, 8, 9, 12, 16, 24, 32)
_SAMPLE_BYTES = 64 << 20
_ROUNDS = 5


class _Choice(NamedTuple):
    schedules: tuple[Schedule, ...]
    max_rows: int  # more wait on arithmetic alone, and take the last schedule

    def for_rows(self, rows: int) -> Sequence[Schedule]:
        return self.schedules if rows <= self.max_rows else self.schedules[-1:]


_CHOICES = {
    "int8": _Choice((Schedule.UNAIDED, Schedule.AHEAD, Schedule.NEXT_TILE), 8),
    "int4": _Choice((Schedule.AHEAD, Schedule.EXPANDED), 24),
}


class _TimedMatrix(NamedTuple):
    matrix: _core.Matrix
    weights: str
    inputs: int
    outputs: int
    size: int  # in bytes


def time_rows(machine: _core.Machine, packed: Packed) -> list[float]:
    """The time of the products for 1, 2, ... 32 rows, relative to one row's. Empty if the model is too small.

    The first model with its type of weights also chooses the machine's schedules for that type.
    """
    products = list(_products(packed))
    if sum(product.size for product in products) < MIN_TIMED_BYTES:
        return []
    weights = max(products, key=lambda product: product.size).weights
    choosing = weights in _CHOICES and not machine.schedules(weights)
    # Each sample goes on where the last one stopped, so that it comes from memory as a pass's weights do.
    upcoming = itertools.cycle(products)
    samples = defaultdict[tuple[int, Schedule | None], list[float]](list)
    for _, rows in itertools.product(range(_ROUNDS), _ROWS):
        for schedule in _CHOICES[weights].for_rows(rows) if choosing else [None]:
            if schedule:
                machine.schedule_by_rows(weights, [schedule])
            samples[rows, schedule].append(_seconds_per_byte(machine, upcoming, rows))

    times = {trial: min(own) for trial, own in samples.items()}  # other programs can only add to a time
    best = [min((trial for trial in times if trial[0] == rows), key=times.__getitem__) for rows in _ROWS]
    if choosing:
        nearest = (next(way for timed, way in best if timed >= rows) for rows in range(1, _ROWS[-1] + 1))
        machine.schedule_by_rows(weights, [way for way in nearest if way])
    return relative_costs([times[trial] for trial in best])


def relative_costs(times: Sequence[float]) -> list[float]:
    """From a time for each of `_ROWS`. One unlucky sample must not make a few rows look dear for the server's life."""
    rising = np.minimum.accumulate(times[::-1])[::-1]  # fewer rows take no longer than more
    arithmetic = rising[-1] / _ROWS[-1]  # and a further row adds no more than its own
    bounded = np.minimum(rising, rising[0] + arithmetic * (np.array(_ROWS) - 1))
    return (np.interp(range(1, _ROWS[-1] + 1), _ROWS, bounded) / bounded[0]).tolist()


def _products(packed: Packed) -> Iterator[_TimedMatrix]:
    for name, tiles in packed.items():
        if name.startswith("layers.") and name.endswith(".tiles"):
            weights = next((own for own, size in _core.GROUP_BYTES.items() if size == tiles.shape[2]), "float32")
            inputs = tiles.shape[1] * (1 if weights == "float32" else _core.GROUP)
            matrix = matrix_of(packed, name.removesuffix(".tiles"), inputs)
            yield _TimedMatrix(matrix, weights, inputs, len(tiles) * _core.TILE, tiles.nbytes)


def _seconds_per_byte(machine: _core.Machine, upcoming: Iterator[_TimedMatrix], rows: int) -> float:
    seconds = size = 0.0
    while size < _SAMPLE_BYTES:
        product = next(upcoming)
        x = np.ones((rows, product.inputs), np.float32)
        out = np.ones((rows, product.outputs), np.float32)
        began = system.work_clock()
        machine.multiply(product.matrix, x, out)
        seconds += system.work_clock() - began
        size += product.size
    return seconds / size
