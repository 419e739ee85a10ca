"""What a pass costs, by its number of rows."""

import statistics
import time
from collections.abc import Sequence

from unmask.backends.interface import Backend, Read, Segment, causal_rows, pages_for, tree_rows

CONTEXT = 256
_ROWS = (1, 4, 8, 16, 32)


def pass_milliseconds(backend: Backend, text: Sequence[int], repeats: int = 40) -> dict[int, float]:
    """Medians of interleaved passes over a chain of draft rows. Logits are computed for every row."""
    pages = range(pages_for(CONTEXT + max(_ROWS)))
    backend.run([Segment(pages, causal_rows(text[:CONTEXT], 0), [])])
    times: dict[int, list[float]] = {count: [] for count in _ROWS}
    for _ in range(repeats):
        for count, own in times.items():
            rows = tree_rows(text[CONTEXT : CONTEXT + count], range(-1, count - 1), CONTEXT)
            segment = Segment(pages, rows, [Read(row, after=row - 1) for row in range(count)])
            began = time.perf_counter()
            backend.run([segment])
            own.append(1000 * (time.perf_counter() - began))
    return {count: statistics.median(own) for count, own in times.items()}
