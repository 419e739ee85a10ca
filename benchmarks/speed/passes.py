"""What a pass costs by its number of rows, beside what memory can deliver."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from unmask.backends.interface import Backend, LogitsRequest, Segment, causal_rows, pages_for, tree_rows

CONTEXT = 256
_ROWS = (1, 4, 6, 8, 16, 32)


def measure(backend: Backend, text: Sequence[int], threads: int, repeats: int = 15) -> dict[str, Any]:
    """Medians of interleaved passes over a chain of draft rows, with logits for each, and of bare reads."""
    pages = range(pages_for(CONTEXT + max(_ROWS)))
    backend.run([Segment(pages, causal_rows(text[:CONTEXT], 0), [])])
    shares = np.ones((threads, backend.weight_bytes // threads // 4), np.uint32)

    def run(count: int) -> None:
        rows = tree_rows(text[CONTEXT : CONTEXT + count], range(-1, count - 1), CONTEXT)
        backend.run([Segment(pages, rows, [LogitsRequest(row, after=row - 1) for row in range(count)])])

    with ThreadPoolExecutor(threads) as pool:
        jobs: list[Callable[[], object]] = [functools.partial(run, count) for count in _ROWS]
        jobs.append(lambda: list(pool.map(np.max, shares)))
        turns = [[_seconds(job) for job in jobs] for _ in range(repeats)]
    *passes, reading = map(statistics.median, zip(*turns, strict=True))
    return {
        "ms": {count: 1000 * seconds for count, seconds in zip(_ROWS, passes, strict=True)},
        "read_gb_per_s": shares.nbytes / reading / 1e9,
        "weights_gb_per_s": backend.weight_bytes / passes[0] / 1e9,
    }


def _seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began
