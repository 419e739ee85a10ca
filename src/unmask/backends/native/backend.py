"""Runs passes on the CPU. A row's result is the same whatever else is in the pass."""

import os
from collections.abc import Sequence

import numpy as np

from unmask import _core
from unmask.backends.cost import PassCost
from unmask.backends.interface import (
    Backend,
    Image,
    LogitsRequest,
    SampledToken,
    Sampling,
    Segment,
    SegmentOutput,
    bytes_per_page,
)
from unmask.backends.native.inputs import Inputs
from unmask.backends.native.packed_model import packed_model
from unmask.backends.native.packing import Head, matrix_of
from unmask.backends.native.stack import Stack
from unmask.backends.native.tuning import time_rows
from unmask.errors import RequestError, UnmaskError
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
        timed = time_rows(self.machine, packed)
        sweep = _INT4_SWEEP if weights == "int4" else 1
        attention, cache_bytes = (_FLOAT_COST[kernels], 2 / sweep) if quantised else (1, 1)
        self.cost = PassCost.of(architecture, _FREE_ROWS * sweep, attention, cache_bytes, timed)
        self.weight_bytes = sum(tensor.nbytes for tensor in packed.values())
        self._inputs = Inputs(checkpoint, packed, self.machine)
        self.embedding = self._inputs.embedding
        self.page_count = page_count
        self.page_bytes = bytes_per_page(architecture, 2 if quantised else 4)
        self.stack = Stack(self.machine, architecture, packed, self.cache_sizes, half=quantised)
        self._norm = packed["norm.weight"]
        gains = checkpoint.read("norm.weight")
        balance = np.divide(self._norm, gains, out=np.ones_like(gains), where=gains != 0)
        self.head = Head(matrix_of(packed, "head", architecture.hidden), balance)
        self._logits = np.empty((_LOGIT_ROWS, architecture.vocabulary), np.float32)

    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        x, layer_embeddings = self._inputs(segments)
        hidden_layers = sorted({layer for segment in segments for layer in segment.hidden_layers})
        marks = [mark for segment in segments for mark in _marks(segment)]
        states, record = self.stack.run(segments, x, hidden_layers, marks, layer_embeddings)
        samples, expected = self._read(segments, x)

        outputs = []
        row = 0
        wanted = 0
        node = 0
        for segment in segments:
            own = (
                states[row : row + len(segment.rows), [hidden_layers.index(t) for t in segment.hidden_layers]]
                if segment.hidden_layers
                else None
            )
            reads = slice(wanted, wanted + len(segment.logits_requests))
            output = SegmentOutput(samples[reads], own, np.array(expected[reads]) if expected else None)
            if record is not None and (nodes := len(segment.rows) - segment.causal_count):
                output = output._replace(record=record[node : node + nodes])
                node += nodes
            outputs.append(output)
            row += len(segment.rows)
            wanted += len(segment.logits_requests)
        return outputs

    def logits(self, x: Floats) -> Floats:
        """The logits of a few rows of the last layer's output. The next call overwrites them."""
        logits = self._logits[: len(x)]
        self.machine.multiply(self.head.matrix, x, logits, norm=self._norm, eps=self.architecture.eps)
        if cap := self.architecture.logit_cap:
            for row in logits:  # each alone, so that its bits cannot depend on its neighbours
                row *= np.float32(1 / cap)
                np.tanh(row, out=row)
                row *= np.float32(cap)
        return logits

    def keep(
        self, pages: Sequence[int], slots: Sequence[int], start: int, window_pages: Sequence[int] | None = None
    ) -> None:
        self.stack.move(pages, slots, start, window_pages)

    def replay(self, record: object, nodes: Sequence[int], source: int, target: int) -> None:
        assert isinstance(record, np.ndarray)
        self.stack.replay(record[list(nodes)], source, target)

    def copy_page(self, source: int, target: int) -> None:
        self.stack.pages.copy(source, target)

    def copy_window_page(self, source: int, target: int) -> None:
        self.stack.window_pages.copy(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self.stack.pages.empty(pages)

    def empty_window_pages(self, pages: Sequence[int]) -> None:
        self.stack.window_pages.empty(pages)

    def empty_states(self, states: Sequence[int]) -> None:
        self.stack.states.empty(states)

    def place_images(self, tokens: Sequence[int], urls: Sequence[str]) -> tuple[list[int], list[Image]]:
        if not self.architecture.takes_images:
            return super().place_images(tokens, urls)
        raise RequestError("The native backend cannot see images; send only text, or use --backend torch.", "messages")

    def _read(self, segments: Sequence[Segment], x: Floats) -> tuple[list[SampledToken | None], list[Floats]]:
        """Each read's sample, and its expected embedding if the model is conditioned on that."""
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
        expected: list[Floats] = []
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
            if self.architecture.self_conditioning:  # sampling has left the logits tempered
                expected += list(self._inputs.expected_embeddings(logits))
        return samples, expected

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
    shared = _core.ADAPTED * segment.adapted + _core.DENOISING * segment.denoising
    marks = [shared + _core.NO_LOGITS] * len(segment.rows)
    for wanted in segment.logits_requests:
        marks[wanted.row] = shared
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
