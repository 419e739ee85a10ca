"""Runs passes on the CPU. A row's result is the same whatever else is in the pass."""

import os
from collections.abc import Sequence

import numpy as np

from unmask import _core
from unmask.backends.cost import PassCost
from unmask.backends.interface import Backend, LogitsRequest, SampledToken, Sampling, Segment, SegmentOutput
from unmask.backends.native.packed_model import packed_model
from unmask.backends.native.packing import Head, matrix_of
from unmask.backends.native.stack import Stack
from unmask.backends.native.tuning import time_rows
from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.storage import Floats

_LOGIT_ROWS = 48  # logits exist for this many rows at a time
_SKIPPED = -2

# For models too small to time: rows whose arithmetic takes as long as reading the weights.
_FREE_ROWS = 16
_INT4_SWEEP = 0.65  # the time to read and expand int4 weights, relative to int8 ones
# The cost of a float product in int8 ones, from the instructions' throughput.
_FLOAT_COST = {"avx512-vnni": 4, "avx512-bw": 2.5, "avx2": 3.5, "neon-dot": 4, "portable": 2}


def chosen_kernels() -> str:
    supported = _core.kernels()
    kernels = os.environ.get("UNMASK_KERNELS") or supported[0]
    if kernels not in supported:
        raise UnmaskError(f"UNMASK_KERNELS is {kernels}, which this CPU cannot run; use one of {', '.join(supported)}.")
    return kernels


class NativeBackend(Backend):
    def __init__(
        self, checkpoint: Checkpoint, weights: str, threads: int, page_count: int, machine: _core.Machine | None = None
    ) -> None:
        """A model that runs beside another takes that one's `machine`, so that their threads do not compete."""
        kernels = chosen_kernels()
        quantised = weights != "float32"
        self.architecture = architecture = checkpoint.architecture
        self.description = f"native ({kernels}, {weights}, {threads} thread{'s' * (threads > 1)})"
        self.weights = weights
        self.threads = threads
        self.machine = machine or _core.Machine(kernels, threads)

        packed = packed_model(checkpoint, self.machine, weights)
        timed = time_rows(self.machine, packed, choose_prefetch=weights == "int8" and machine is None)
        sweep = _INT4_SWEEP if weights == "int4" else 1
        attention, cache_bytes = (_FLOAT_COST[kernels], 2 / sweep) if quantised else (1, 1)
        self.cost = PassCost.of(architecture, _FREE_ROWS * sweep, attention, cache_bytes, timed)
        self.weight_bytes = sum(tensor.nbytes for tensor in packed.values())
        self.embedding = checkpoint.table("embed.weight")
        self.stack = Stack(self.machine, architecture, packed, page_count, half=quantised)
        self._norm = packed["norm.weight"]
        gains = checkpoint.read("norm.weight")
        balance = np.divide(self._norm, gains, out=np.ones_like(gains), where=gains != 0)
        self.head = Head(matrix_of(packed, "head", architecture.hidden), balance)
        self._logits = np.empty((_LOGIT_ROWS, architecture.vocabulary), np.float32)
        self.page_count = page_count
        self.page_bytes = self.stack.cache[0].nbytes

    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        x = self.embedding[[row.token for segment in segments for row in segment.rows]]
        hidden_layers = sorted({layer for segment in segments for layer in segment.hidden_layers})
        marks = [mark for segment in segments for mark in _marks(segment)]
        states = self.stack.forward(((segment.pages, segment.rows) for segment in segments), x, hidden_layers, marks)
        samples = self._read(segments, x)

        outputs = []
        row = 0
        wanted = 0
        for segment in segments:
            own = (
                states[row : row + len(segment.rows), [hidden_layers.index(t) for t in segment.hidden_layers]]
                if segment.hidden_layers
                else None
            )
            outputs.append(SegmentOutput(samples[wanted : wanted + len(segment.logits_requests)], own))
            row += len(segment.rows)
            wanted += len(segment.logits_requests)
        return outputs

    def logits(self, x: Floats) -> Floats:
        """The logits of a few rows of the last layer's output. The next call overwrites them."""
        logits = self._logits[: len(x)]
        self.machine.multiply(self.head.matrix, x, logits, norm=self._norm, eps=self.architecture.eps)
        return logits

    def keep(self, pages: Sequence[int], slots: Sequence[int], start: int) -> None:
        self.stack.move(pages, slots, start)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self.stack.empty_pages(pages)

    def copy_page(self, source: int, target: int) -> None:
        self.stack.copy_page(source, target)

    def _read(self, segments: Sequence[Segment], x: Floats) -> list[SampledToken | None]:
        logits_requests: list[tuple[Segment, LogitsRequest]] = []
        rows = []
        follows = []
        first_row = 0
        for segment in segments:
            first_read = len(logits_requests)
            for wanted in segment.logits_requests:
                logits_requests.append((segment, wanted))
                rows.append(first_row + wanted.row)
                follows.append((first_read + wanted.after if wanted.after >= 0 else -1, segment.rows[wanted.row].token))
            first_row += len(segment.rows)

        vocabulary = self.architecture.vocabulary
        samplings = (segment.sampling for segment, _ in logits_requests)
        draws = [(s.temperature, min(s.top_k, vocabulary), s.top_p, s.min_p, s.shaped) for s in samplings]
        settings = np.array(draws, np.float32)
        keys = np.array([wanted.key for _, wanted in logits_requests], np.uint64)
        tokens = np.empty(len(logits_requests), np.int32)
        stats = np.empty((len(logits_requests), 2), np.float32)
        samples: list[SampledToken | None] = []
        for first in range(0, len(logits_requests), _LOGIT_ROWS):
            piece = slice(first, first + _LOGIT_ROWS)
            logits = self.logits(x[rows[piece]])
            for own_logits, (segment, wanted) in zip(logits, logits_requests[piece], strict=True):
                _process(own_logits, segment.sampling, wanted)
            self.machine.read(logits, first, settings, keys, np.array(follows, np.int32), tokens, stats)
            for index, own_logits in enumerate(logits, first):
                token = int(tokens[index])
                samples.append(
                    None if token == _SKIPPED else self.sample(own_logits, token, stats[index], *logits_requests[index])
                )
        return samples

    def sample(
        self, logits: Floats, token: int, stats: Floats, segment: Segment, wanted: LogitsRequest
    ) -> SampledToken:
        log_total, entropy = stats
        top: list[tuple[int, float]] = []
        if count := min(segment.top, len(logits)):
            tokens = np.empty((1, count), np.int32)
            logprobs = np.empty((1, count), np.float32)
            self.machine.rank(logits[None], tokens, logprobs)
            top = list(zip(tokens[0].tolist(), logprobs[0].tolist(), strict=True))
        scored = None if wanted.score is None else float(logits[wanted.score] - log_total)
        return SampledToken(token, float(logits[token] - log_total), float(entropy), top, scored)


def _marks(segment: Segment) -> list[int]:
    adapted = _core.ADAPTED * segment.adapted
    marks = [adapted + _core.NO_LOGITS] * len(segment.rows)
    for wanted in segment.logits_requests:
        marks[wanted.row] = adapted
    return marks


def _process(logits: Floats, sampling: Sampling, wanted: LogitsRequest) -> None:
    if len(wanted.repeated) and sampling.repetition_penalty != 1:
        repeated = np.asarray(wanted.repeated)
        penalty = sampling.repetition_penalty
        before = logits[repeated]
        logits[repeated] = np.where(before > 0, before / penalty, before * penalty)
    if wanted.bias:
        logits[list(wanted.bias)] += np.array(list(wanted.bias.values()), np.float32)
    if wanted.allowed is not None:
        _core.restrict_to(logits, wanted.allowed)
