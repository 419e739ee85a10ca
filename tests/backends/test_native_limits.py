"""What the core takes of the machine: memory at a long context, and CPU time when there is no work."""

import sys
import time

import numpy as np
import psutil
import pytest

from unmask import _core
from unmask.backends.interface import causal_rows, pages_for
from unmask.backends.native.packing import Packer
from unmask.backends.native.stack import Stack
from unmask.families.architecture import Architecture, LayerSpec, Rope


def test_attention_at_131072_tokens_is_right_and_builds_no_matrix_of_rows_by_slots():
    context, rows, width, random = 131_072, 512, 16, np.random.default_rng(0)
    shape = Architecture(1, width, (LayerSpec(mlp=1),), 1, 1, width, eps=0, rope=Rope(()), context=context)
    # A layer that only adds what it attends to, with its normed input as query, key and value.
    tensors = {name: np.zeros(size, "f") + ("norm" in name) for name, size in shape.layer_shapes(0).items()}
    tensors |= {f"{name}.weight": np.eye(width, dtype="f") for name in ("q", "k", "v", "out")}
    machine, pages = _core.Machine(_core.kernels()[0], 2), range(pages_for(context))
    stack = Stack(machine, shape, dict(Packer(machine, "float32").layer("layers.0", tensors)), len(pages), half=False)
    past, x = random.normal(0, 2, (context - rows, 2 * width)).astype("f"), random.normal(size=(rows, width))
    x /= np.sqrt(np.square(x).mean(axis=1, keepdims=True))
    stack.inject([(pages, causal_rows([0] * len(past), 0))], past)

    got, before = x.astype("f"), psutil.Process().memory_info().rss
    stack.forward([(pages, causal_rows([0] * rows, len(past)))], got)
    assert psutil.Process().memory_info().rss - before < rows * context * 4 / 5  # scratch memory stays with the stack

    keys, values = (np.concatenate([half, x]) for half in np.split(past, 2, axis=1))
    for row in (0, 200, rows - 1):
        seen = len(past) + row + 1
        odds = np.exp(keys[:seen] @ x[row] / width**0.5)
        np.testing.assert_allclose(got[row], x[row] + odds @ values[:seen] / odds.sum(), atol=2e-4)


@pytest.mark.skipif(sys.platform == "darwin", reason="needs lasting thread ids")
def test_idle_workers_sleep():
    machine, others = _core.Machine("portable", 1), {thread.id for thread in psutil.Process().threads()}
    matrix = Packer(machine, "int8").lone(np.ones((256, 8), "f"))
    machine = _core.Machine("portable", 4)
    machine.multiply(matrix, np.ones((1, 8), "f"), np.empty((1, 256), "f"))
    time.sleep(0.5)
    workers = [thread for thread in psutil.Process().threads() if thread.id not in others]
    assert len(workers) >= 3
    assert sum(thread.user_time + thread.system_time for thread in workers) < 0.05
