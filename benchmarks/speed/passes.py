"""What a pass costs by its number of rows, beside the least that its bytes and its multiplications could take."""

import ctypes
import functools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from unmask.backends.interface import Backend, LogitsRequest, Segment, causal_rows, pages_for, tree_rows

CONTEXT = 256
_ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 32)
_BARE_BYTES = 1 << 30  # for each thread
_BARE_PRODUCTS = 1 << 34


class Hardware:
    """Bare loops, on as many threads as a backend has."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._shares = np.ones((threads, _BARE_BYTES), np.uint8)
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "bare.so"
            source = Path(__file__).with_name("bare.cpp")
            subprocess.run(["c++", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
            self._loops = ctypes.CDLL(str(library))

    def bytes_per_second(self) -> float:
        def read(thread: int) -> None:
            self._loops.read_bytes(ctypes.c_void_p(self._shares[thread].ctypes.data), ctypes.c_size_t(_BARE_BYTES))

        return _BARE_BYTES * self._runs_per_second(read)

    def products_per_second(self) -> float:
        count = ctypes.c_size_t(_BARE_PRODUCTS)
        return _BARE_PRODUCTS * self._runs_per_second(lambda _: self._loops.multiply_bytes(count))

    def _runs_per_second(self, job: Callable[[int], None]) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            return self._threads / seconds_of(lambda: list(pool.map(job, range(self._threads))))


def measure(backend: Backend, text: Sequence[int], threads: int, repeats: int = 9) -> dict[str, Any]:
    """Medians of interleaved passes over a chain of draft rows, with logits for each, and of the bare loops."""
    pages = range(pages_for(CONTEXT + max(_ROWS)))
    backend.run([Segment(pages, causal_rows(text[:CONTEXT], 0), [])])
    hardware = Hardware(threads)

    def run(count: int) -> None:
        rows = tree_rows(text[CONTEXT : CONTEXT + count], range(-1, count - 1), CONTEXT)
        backend.run([Segment(pages, rows, [LogitsRequest(row, after=row - 1) for row in range(count)])])

    def turn() -> list[float]:
        passes = (seconds_of(functools.partial(run, count)) for count in _ROWS)
        return [*passes, hardware.bytes_per_second(), hardware.products_per_second()]

    *passes, reading, multiplying = map(statistics.median, zip(*(turn() for _ in range(repeats)), strict=True))
    products = backend.architecture.products_per_row
    least = [max(backend.weight_bytes / reading, count * products / multiplying) for count in _ROWS]
    return {
        "ms": {count: 1000 * seconds for count, seconds in zip(_ROWS, passes, strict=True)},
        "over_least": {count: own / bound for count, own, bound in zip(_ROWS, passes, least, strict=True)},
        "bare": {"GB read a second": reading / 1e9, "G multiply-adds a second": multiplying / 1e9},
    }


def seconds_of(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began
