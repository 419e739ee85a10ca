"""Gemma 4 and Qwen3.5 at published shapes: what a pass costs, failing drafts, and DiffusionGemma's size."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.shapes import SHAPES, layout_of, write_cut
from benchmarks.speed.passes import Hardware, seconds_of
from unmask.backends.interface import LogitsRequest, Sampling, Segment, block_rows, causal_rows, pages_for, tree_rows
from unmask.backends.memory import Footprint
from unmask.backends.native.backend import NativeBackend
from unmask.backends.native.packed_model import packed_model
from unmask.frontend.runtime import Options, Runtime
from unmask.model import Model

_CONTEXT = 256
_REPEATS = 9
_ANSWER = 200
_ALPHABET = 24  # tokens that a failing draft's answer is drawn from: few enough that there is always a match to follow


def passes(runtime: Runtime) -> None:
    """A plain row, and a chain of eight draft rows of which half are kept, against their memory or arithmetic time."""
    backend = runtime.backend
    assert isinstance(backend, NativeBackend)
    text = _text(runtime, _CONTEXT + 8)
    pages = range(pages_for(len(text)))
    backend.run([Segment(pages, causal_rows(text[:_CONTEXT], 0), [])])

    def one_row() -> None:
        backend.run([Segment(pages, causal_rows(text[_CONTEXT:][:1], _CONTEXT), [LogitsRequest(0)], states=(0, 1))])

    def eight_rows() -> None:
        rows = tree_rows(text[_CONTEXT:], range(-1, 7), _CONTEXT)
        segment = Segment(pages, rows, [LogitsRequest(row, after=row - 1) for row in range(8)], states=(0, 1))
        backend.accept(segment, backend.run([segment])[0], range(4))

    hardware = Hardware(backend.threads)
    turns = [
        (seconds_of(one_row), seconds_of(eight_rows), hardware.bytes_per_second(), hardware.products_per_second())
        for _ in range(_REPEATS)
    ]
    one, eight, reading, multiplying = map(statistics.median, zip(*turns, strict=True))
    print(f"Bare loops: {reading / 1e9:.1f} GB and {multiplying / 1e9:.0f} G multiply-adds a second")
    routed = sum(array.nbytes for name, array in _packed(runtime).items() if ".experts." in name)
    for rows, seconds in ((1, one), (8, eight)):
        read = backend.weight_bytes - routed * (1 - backend.cost.chosen) ** rows
        least = max(read / reading, rows * backend.architecture.products_per_row / multiplying)
        print(f"{rows}-row pass: {1000 * seconds:.1f} ms, {seconds / least:.2f} times the least")


def failing(runtime: Runtime) -> None:
    """`verified` against `plain`, on an answer that is noise but always seems to repeat itself."""
    alphabet = _text(runtime, _ALPHABET)
    prompt: list[int] = np.random.default_rng(1).choice(alphabet, _CONTEXT).tolist()
    bias = dict.fromkeys(map(str, alphabet), 100)
    model = Model(runtime)

    def timed(decoding: str, seed: int) -> tuple[float, int]:
        reply = model.complete(prompt, decoding=decoding, seed=seed, max_tokens=_ANSWER, temperature=2, logit_bias=bias)
        return reply.timings.decode_ms, reply.timings.forward_passes

    pairs = [(timed("plain", seed), timed("verified", seed)) for seed in range(5)]
    ratio = statistics.median(plain / verified for (plain, _), (verified, _) in pairs)
    per_pass = _ANSWER / statistics.fmean(count for _, (_, count) in pairs)
    print(f"Verified runs at {ratio:.2f} times plain's speed, and settles {per_pass:.2f} tokens a pass")


def size(runtime: Runtime) -> None:
    """DiffusionGemma's whole size, from one layer of each kind and the whole vocabulary, and a canvas's pass."""
    backend = runtime.backend
    with tempfile.TemporaryDirectory() as folder:
        whole = layout_of(SHAPES["diffusiongemma"][0], Path(folder)).architecture
    packed = _packed(runtime)
    sliding, full = (sum(own.nbytes for name, own in packed.items() if f"layers.{i}." in name) for i in (0, 1))
    total = backend.weight_bytes - sliding - full + sum(sliding if spec.window else full for spec in whole.specs)
    needs = Footprint.of(whole, backend.weights, native=True, dflash=None).needs()
    print(f"Layers of {sliding / 1e6:.0f} and {full / 1e6:.0f} MB make {total / 1e9:.2f} GB of weights in all")
    print(f"With the program, a pass and the least cache, it is admitted from {needs / 1e9:.2f} GB")

    rows = block_rows(_text(runtime, 256), 0)
    reads = [LogitsRequest(row) for row in range(len(rows))]

    def canvas(wanted: list[LogitsRequest]) -> float:
        segment = Segment(range(8), rows, wanted, Sampling(0.6, shaped=True), hidden_layers=(1,), denoising=True)
        return min(seconds_of(lambda: backend.run([segment])) for _ in range(2))

    layers = canvas([])
    print(f"A canvas's pass would take {canvas(reads) + layers * (whole.layers / 2 - 1):.1f} s")


def _packed(runtime: Runtime) -> dict[str, np.ndarray]:
    assert isinstance(runtime.backend, NativeBackend)
    return dict(packed_model(runtime.checkpoint, runtime.backend.machine, runtime.backend.weights))


def _text(runtime: Runtime, length: int) -> list[int]:
    return np.random.default_rng(0).integers(2, runtime.backend.architecture.vocabulary, length).tolist()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks layers", description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--weights", choices=["int4", "int8"], default="int4")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints and their packed weights for the next run")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["UNMASK_HOME"] = str(home := args.folder or Path(scratch))
        for name in args.shapes:
            if not (folder := home / name).exists():
                folder.mkdir(parents=True)
                write_cut(name, folder, whole_vocabulary=name == "diffusiongemma")
            runtime = Runtime(folder, Options(backend="native", weights=args.weights, threads=args.threads))
            shape = runtime.backend.architecture
            print(f"{name}, {shape.layers} layers, on {runtime.backend.description}")
            if shape.diffusion:
                size(runtime)
            else:
                if shape.specs[0].experts:
                    failing(runtime)
                passes(runtime)
            runtime.close()


if __name__ == "__main__":
    main()
