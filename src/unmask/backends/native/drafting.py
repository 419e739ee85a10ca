"""What the published drafters do between the core's calls, on a few rows."""

import numpy as np

from unmask import _core
from unmask.backends.guesses import Ranking, ranking_of
from unmask.storage import Floats


def normed(x: Floats, gains: Floats, eps: float) -> Floats:
    return x * gains / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + np.float32(eps))


def product(
    machine: _core.Machine, matrix: _core.Matrix, x: Floats, width: int, emit: _core.Emit = _core.Emit.STORE
) -> Floats:
    out = np.empty((len(x), width), np.float32)
    machine.multiply(matrix, x, out, emit)
    return out


def likeliest(machine: _core.Machine, logits: Floats, count: int) -> Ranking:
    size = (len(logits), min(count, logits.shape[1]))
    tokens = np.empty(size, np.int32)
    logprobs = np.empty(size, np.float32)
    machine.rank(logits, tokens, logprobs)
    return ranking_of(tokens, np.exp(logprobs))
