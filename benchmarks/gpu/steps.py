"""What a step takes: in all, on the host, and in launches."""

import argparse
import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.gpu.shapes import SHAPES, RandomBackend, shrunk, weights_read
from unmask.backends.interface import Backend, LogitsRequest, Sampling, Segment, block_rows, causal_rows, pages_for
from unmask.backends.torch import device as device_module
from unmask.backends.torch.compiled import graphs
from unmask.backends.torch.compiled.backend import BUCKETS
from unmask.backends.torch.transfer import received

_REPEATS = 15
_MARGIN_S = 75  # that compiling one more bucket is allowed
_HEADINGS = "rows | reading weights | eager: step, host, launches | compiled: step, host, launches | gain | same picks"


class Timing(NamedTuple):
    seconds: float
    on_host: float
    launches: int
    picks: list[int]

    def __str__(self) -> str:
        return f"{1e3 * self.seconds:8.2f} ms {1e3 * self.on_host:7.2f} ms {self.launches:5}"


def main(options: argparse.Namespace) -> int:
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        print("PyTorch sees no CUDA GPU. To see that this runs, add: --device cpu --shrunk")
        return 1
    deadline = time.monotonic() + 60 * options.minutes - _MARGIN_S
    graphs.COMPILER = options.compiler
    graphs.keep_kernels_at_home()
    torch.manual_seed(0)
    bandwidth = _bytes_a_second(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"torch {torch.__version__} on {name}, which reads {bandwidth / 1e9:.0f} GB/s; {options.weights}")
    print(f"Medians of {_REPEATS} steps after {options.context} tokens. Every row is sampled.")
    print("Random weights show the cost of a step, and nothing about tokens a pass.")
    incomplete = False
    for model in options.models:
        print(f"\n{model}{', shrunk' * options.shrunk}", flush=True)
        try:
            _time_model(model, options, bandwidth, deadline)
        except Exception as error:  # the other shapes may still fit and compile
            print(f"Stopped by {type(error).__name__}: {error!s:.1000}")
            incomplete = True
        gc.collect()
        torch.cuda.empty_cache()
    return incomplete


def _time_model(name: str, options: argparse.Namespace, bandwidth: float, deadline: float) -> None:
    def check_clock(rows: int) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"steps of {rows} rows and more were skipped; allow more --minutes")

    sizes = sorted(options.rows)
    check_clock(sizes[0])
    shape = shrunk(SHAPES[name]) if options.shrunk else SHAPES[name]
    pages = pages_for(options.context + sizes[-1])
    backend = RandomBackend(name, shape, options.device, options.weights, pages)
    text = torch.randint(shape.vocabulary, (options.context + sizes[-1],)).tolist()
    if options.context:
        backend.run([Segment(range(pages), causal_rows(text[: options.context], 0), [])])

    def step(count: int) -> Segment:
        rows = (block_rows if shape.diffusion else causal_rows)(text[options.context :][:count], options.context)
        reads = [LogitsRequest(row, key=row) for row in range(count)]
        return Segment(range(pages), rows, reads, Sampling(0.7), denoising=bool(shape.self_conditioning))

    eager = {rows: timed(backend, step(rows)) for rows in sizes}
    backend.compile(BUCKETS["cuda"][:3])
    print(_HEADINGS)
    for rows in sizes:
        check_clock(rows)
        ours = timed(backend, step(rows))
        reading = weights_read(shape, rows) * backend.dtype.itemsize / bandwidth
        same = sum(a == b for a, b in zip(ours.picks, eager[rows].picks, strict=True))
        gain = eager[rows].seconds / ours.seconds
        print(f"{rows:4} | {1e3 * reading:12.2f} ms | {eager[rows]} | {ours}   | {gain:.1f}x | {same}", flush=True)


def timed(backend: Backend, segment: Segment) -> Timing:
    """The first step compiles, and is not counted."""
    [output] = backend.run([segment])
    with torch.profiler.profile(acc_events=True) as profile, _waits(backend, marked=True):
        backend.run([segment])
    steps = []
    with _waits(backend) as waits:
        for _ in range(_REPEATS):
            waits.clear()
            began = time.perf_counter()
            backend.run([segment])
            steps.append((seconds := time.perf_counter() - began, seconds - sum(waits)))
    seconds, on_host = map(statistics.median, zip(*steps, strict=True))
    picks = [sample.token for sample in output.samples if sample]
    return Timing(seconds, on_host, _launches(profile.events(), _on_cuda(backend)), picks)


@contextlib.contextmanager
def _waits(backend: Any, marked: bool = False) -> Iterator[list[float]]:
    """The times for which the host is idle. A CPU has no such times, so there they are those within graphs."""
    waits = []

    def clocked(function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            began = time.perf_counter()
            with torch.profiler.record_function("graph") if marked else contextlib.nullcontext():
                result = function(*arguments)
            waits.append(time.perf_counter() - began)
            return result

        return call

    def waiting_first(tensors: Any) -> object:
        clocked(torch.cuda.synchronize)(backend.device)
        return received(tensors)

    if _on_cuda(backend):
        patch: Any = mock.patch.object(device_module, "received", waiting_first)
    else:
        patch = mock.patch.object(graphs.Graphs, "_run", clocked(graphs.Graphs._run))
    with patch:
        yield waits


def _launches(events: Any, on_cuda: bool) -> int:
    """Of kernels, graphs and copies. On a CPU, graphs and the operators outside them, views included."""
    if on_cuda:
        calls = (event.name for event in events if event.name.startswith("cu"))
        return sum("Launch" in name or "Memcpy" in name or "Memset" in name for name in calls)
    return sum(event.cpu_parent is None for event in events)


def _on_cuda(backend: Any) -> bool:
    return backend.device.type == "cuda"


def _bytes_a_second(device: torch.device) -> float:
    """By summing an array that is far larger than any cache."""
    array = torch.ones(2**30 if device.type == "cuda" else 2**27, device=device)
    times = []
    for _ in range(5):
        began = time.perf_counter()
        array.sum().item()
        times.append(time.perf_counter() - began)
    return array.nbytes / min(times)
