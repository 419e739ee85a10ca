"""What a GPU would do with a compiled step, on a CPU and without the compiler, which takes a minute for each model.

A graph is replayed as CUDA replays it: the same operators on the same memory, with no Python between them.
UNMASK_TEST_COMPILER=inductor runs the real compiler instead.
"""

import os

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from unmask.backends import choose
from unmask.backends.torch.compiled import attention, backend, graphs

COMPILER = os.environ.get("UNMASK_TEST_COMPILER")

aten = torch.ops.aten
CROSSINGS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.bincount.default, aten.lift_fresh.default}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args, kwargs or {}, outputs := operator(*args, **kwargs or {})))
        return outputs

    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            if not operator.is_view:
                for kept, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                    kept.copy_(new)


def capture(_, run):
    with Recording() as recording:
        outputs = run()
    assert not CROSSINGS & {operator for operator, *_ in recording.calls}, "CUDA could not capture this"
    return recording.replay, outputs


def listed_attention(q, k, v, block_mask, scale, **_):
    """FlexAttention's contract: a key counts if its block is listed for the row's tile, and the mask allows it."""
    tile, page = block_mask.BLOCK_SIZE
    rows, places = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    indices, counts = block_mask.kv_indices[0, 0].long(), block_mask.kv_num_blocks[0, 0]
    listed = torch.zeros_like(indices, dtype=torch.bool).scatter(
        1, indices, places[: indices.shape[1]] < counts[:, None]
    )
    visible = listed[rows // tile, places // page] & block_mask.mask_mod(0, 0, rows, places)
    return functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)


def install(patch, buckets):
    patch.setitem(backend.BUCKETS, "cpu", buckets)
    patch.setattr(choose, "_MAX_CONTEXTS", 2)  # without the compiler, attention multiplies the whole cache
    if COMPILER:
        patch.setattr(graphs, "COMPILER", COMPILER)
        return
    patch.setattr(torch, "compile", lambda function, **_: function)
    patch.setattr(attention, "flex_attention", listed_attention)
    patch.setattr(graphs, "REPLAYING", ("cpu",))
    patch.setattr(graphs.Graphs, "_capture", capture)
