"""Times a model's own matrices on this machine: which way of prefetching is fastest, and what rows cost.

It takes a fraction of a second, so it is done at every start, and no record of it can go stale.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unmask import _core, system
from unmask.backends.native.packing import Packed, matrix_of

MIN_TIMED_BYTES = 32 << 20  # fewer stay in the CPU's caches, and say nothing of a pass
_ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 32)
_MAX_CHOOSING_ROWS = 8  # more rows wait on arithmetic, and take several sweeps anyway
_SAMPLE_BYTES = 64 << 20
_ROUNDS = 5


class _TimedMatrix(NamedTuple):
    matrix: _core.Matrix
    inputs: int
    outputs: int
    size: int  # in bytes


def time_rows(machine: _core.Machine, packed: Packed, choose_prefetch: bool) -> list[float]:
    """The time of the products for 1, 2, ... 32 rows, relative to one row's. Empty if the model is too small."""
    products = list(_products(packed))
    if sum(product.size for product in products) < MIN_TIMED_BYTES:
        return []
    # Each sample goes on where the last one stopped, so that it comes from memory as a pass's weights do.
    upcoming = itertools.cycle(products)
    samples = defaultdict[tuple[int, _core.Prefetch | None], list[float]](list)
    for _, rows in itertools.product(range(_ROUNDS), _ROWS):
        for prefetch in _core.Prefetch if choose_prefetch and rows <= _MAX_CHOOSING_ROWS else [None]:
            if choose_prefetch:
                machine.prefetch_by_rows([prefetch] * rows if prefetch else [])
            samples[rows, prefetch].append(_seconds_per_byte(machine, upcoming, rows))

    times = {trial: min(own) for trial, own in samples.items()}  # other programs can only add to a time
    best = [min((trial for trial in times if trial[0] == rows), key=times.__getitem__) for rows in _ROWS]
    if choose_prefetch:
        nearest = (next(way for timed, way in best if timed >= rows) for rows in range(1, _MAX_CHOOSING_ROWS + 1))
        machine.prefetch_by_rows([way for way in nearest if way])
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
            inputs = tiles.shape[1] * (_core.GROUP if tiles.dtype == np.uint8 else 1)
            matrix = matrix_of(packed, name.removesuffix(".tiles"), inputs)
            yield _TimedMatrix(matrix, inputs, len(tiles) * _core.TILE, tiles.nbytes)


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
