"""Runs passes on the CPU. A row's result is the same whatever else is in the pass."""

import os
from collections.abc import Sequence

import numpy as np

from unmask import _core
from unmask.backends.cost import PassCost
from unmask.backends.interface import Backend, Pick, Read, Readout, Sampling, Segment
from unmask.backends.native.dflash import NativeDFlash
from unmask.backends.native.packed_model import packed_model
from unmask.backends.native.packing import Head, matrix_of
from unmask.backends.native.stack import Stack
from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.dflash import DFlash
from unmask.storage import Floats

_LOGIT_ROWS = 48  # logits exist for this many rows at a time
_SKIPPED = -2

# Rows whose arithmetic takes as long as reading int8 weights, and the cost of a float product in int8 ones.
# The x86 pairs are fitted to timings on Zen 5, Skylake and Zen 3; the others follow from the instructions' throughput.
_BALANCE = {"avx512-vnni": (20, 4), "avx512-bw": (6, 2.5), "avx2": (6, 3.5), "neon-dot": (6, 4), "portable": (1.5, 2)}
_INT4_SWEEP = 0.65  # the time to read and expand int4 weights, relative to int8 ones


def chosen_kernels() -> str:
    supported = _core.kernels()
    kernels = os.environ.get("UNMASK_KERNELS") or supported[0]
    if kernels not in supported:
        raise UnmaskError(f"UNMASK_KERNELS is {kernels}, which this CPU cannot run; use one of {', '.join(supported)}.")
    return kernels


class NativeBackend(Backend):
    def __init__(self, checkpoint: Checkpoint, weights: str, threads: int, page_count: int) -> None:
        kernels, quantised = chosen_kernels(), weights != "float32"
        self.architecture = architecture = checkpoint.architecture
        self.description = f"native ({kernels}, {weights}, {threads} thread{'s' * (threads > 1)})"
        free_rows, float_cost = _BALANCE[kernels]
        sweep = _INT4_SWEEP if weights == "int4" else 1
        self.cost = PassCost.of(architecture, free_rows * sweep, *((float_cost, 2 / sweep) if quantised else (1, 1)))
        self._weights = weights
        self.machine = _core.Machine(kernels, threads)

        packed = packed_model(checkpoint, self.machine, weights)
        self.weight_bytes = sum(tensor.nbytes for tensor in packed.values())
        self._embedding = checkpoint.table("embed.weight")
        self.stack = Stack(self.machine, architecture, packed, page_count, half=quantised)
        self._norm = packed["norm.weight"]
        gains = checkpoint.read("norm.weight")
        balance = np.divide(self._norm, gains, out=np.ones_like(gains), where=gains != 0)
        self._head = Head(matrix_of(packed, "head", architecture.hidden), balance)
        self._logits = np.empty((_LOGIT_ROWS, architecture.vocabulary), np.float32)
        self.page_count, self.page_bytes = page_count, self.stack.cache[0].nbytes

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        x = self._embedding[[row.token for segment in segments for row in segment.rows]]
        taps = sorted({layer for segment in segments for layer in segment.taps})
        marks = [mark for segment in segments for mark in _marks(segment)]
        states = self.stack.forward(((segment.pages, segment.rows) for segment in segments), x, taps, marks)
        picks = self._read(segments, x)

        readouts, row, read = [], 0, 0
        for segment in segments:
            own = states[row : row + len(segment.rows), [taps.index(t) for t in segment.taps]] if segment.taps else None
            readouts.append(Readout(picks[read : read + len(segment.reads)], own))
            row, read = row + len(segment.rows), read + len(segment.reads)
        return readouts

    def logits(self, x: Floats) -> Floats:
        """The logits of a few rows of the last layer's output. The next call overwrites them."""
        logits = self._logits[: len(x)]
        self.machine.multiply(self._head.matrix, x, logits, norm=self._norm, eps=self.architecture.eps)
        return logits

    def attach_dflash(self, dflash: DFlash) -> None:
        self.denoiser = NativeDFlash(dflash, self._embedding, self._head, self.machine, self._weights, self.page_count)

    def keep(self, pages: Sequence[int], slots: Sequence[int], start: int) -> None:
        self.stack.move(pages, slots, start)

    def empty_pages(self, pages: Sequence[int]) -> None:
        super().empty_pages(pages)
        self.stack.empty_pages(pages)

    def _copy_page(self, source: int, target: int) -> None:
        self.stack.copy_page(source, target)

    def _read(self, segments: Sequence[Segment], x: Floats) -> list[Pick | None]:
        reads: list[tuple[Segment, Read]] = []
        rows, follows, first_row = [], [], 0
        for segment in segments:
            first_read = len(reads)
            for read in segment.reads:
                reads.append((segment, read))
                rows.append(first_row + read.row)
                follows.append((first_read + read.after if read.after >= 0 else -1, segment.rows[read.row].token))
            first_row += len(segment.rows)

        vocabulary = self.architecture.vocabulary
        samplings = (segment.sampling for segment, _ in reads)
        draws = [(s.temperature, min(s.top_k, vocabulary), s.top_p, s.min_p, s.shaped) for s in samplings]
        settings, keys = np.array(draws, np.float32), np.array([read.key for _, read in reads], np.uint64)
        tokens, stats = np.empty(len(reads), np.int32), np.empty((len(reads), 2), np.float32)
        picks: list[Pick | None] = []
        for first in range(0, len(reads), _LOGIT_ROWS):
            piece = slice(first, first + _LOGIT_ROWS)
            logits = self.logits(x[rows[piece]])
            for own_logits, (segment, read) in zip(logits, reads[piece], strict=True):
                _steer(own_logits, segment.sampling, read)
            self.machine.read(logits, first, settings, keys, np.array(follows, np.int32), tokens, stats)
            for index, own_logits in enumerate(logits, first):
                token = int(tokens[index])
                picks.append(None if token == _SKIPPED else self.pick(own_logits, token, stats[index], *reads[index]))
        return picks

    def pick(self, logits: Floats, token: int, stats: Floats, segment: Segment, read: Read) -> Pick:
        log_total, entropy = stats
        top: list[tuple[int, float]] = []
        if count := min(segment.top, len(logits)):
            tokens, logprobs = np.empty((1, count), np.int32), np.empty((1, count), np.float32)
            self.machine.rank(logits[None], tokens, logprobs)
            top = list(zip(tokens[0].tolist(), logprobs[0].tolist(), strict=True))
        scored = None if read.score is None else float(logits[read.score] - log_total)
        return Pick(token, float(logits[token] - log_total), float(entropy), top, scored)


def _marks(segment: Segment) -> list[int]:
    adapted = _core.ADAPTED * segment.adapted
    marks = [adapted + _core.UNREAD] * len(segment.rows)
    for read in segment.reads:
        marks[read.row] = adapted
    return marks


def _steer(logits: Floats, sampling: Sampling, read: Read) -> None:
    if len(read.repeated) and sampling.repetition_penalty != 1:
        repeated, penalty = np.asarray(read.repeated), sampling.repetition_penalty
        before = logits[repeated]
        logits[repeated] = np.where(before > 0, before / penalty, before * penalty)
    if read.bias:
        logits[list(read.bias)] += np.array(list(read.bias.values()), np.float32)
    if read.allowed is not None:
        _core.restrict_to(logits, read.allowed)
