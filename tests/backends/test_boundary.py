"""The C++ boundary refuses every shape and index that does not fit."""

import numpy as np
import pytest

from unmask import _core
from unmask.backends.interface import LogitsRequest, Row, Segment

MACHINE = _core.Machine("portable", 2)
HEAD_ELEMENTS = _core.head_elements(4)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def matrix(outputs=32, inputs=8):
    return _core.Matrix(zeros(outputs // 32, inputs, 32), None, None, inputs)


def transformer(
    heads=2,
    kv_heads=1,
    frequencies=(1.0,),
    norm=8,
    out_inputs=8,
    width=8,
    rank=4,
    span=1,
    cache=(2, 1, 1, HEAD_ELEMENTS),
    experts=None,
):
    mlp, adapter = (matrix(), matrix(inputs=width)), (matrix(), matrix(inputs=rank))
    layer = _core.Layer(zeros(norm), matrix(), None, None, matrix(inputs=out_inputs), zeros(8), mlp, adapter, experts)
    shape = _core.Shape(8, heads, kv_heads, 4, 1e-5, frequencies, 1, 0.1, span)
    return _core.Transformer(MACHINE, shape, [layer], zeros(*cache))


def experts(router_inputs=8, preferences=4, widths=(8, 8, 8, 8), chosen=2, groups=2, chosen_groups=1):
    mlps = [(matrix(), matrix(inputs=width)) for width in widths]
    transformer(
        experts=_core.Experts(matrix(inputs=router_inputs), zeros(preferences), mlps, chosen, groups, chosen_groups, 1)
    )


def forward(row=(0, 0, 1, 0, 0), pages=(0,), x=(1, 8), hidden_layers=(), states=None):
    states = zeros(*(states or (1, len(hidden_layers), 8)))
    transformer().forward(
        np.array([(*row, 0)]), np.array(pages, np.int32), zeros(*x), np.array(hidden_layers, np.int32), states
    )


def read(logits=(2, 5), first=0, setting=(0, 0, 1, 0, 0), follows=((-1, 0), (0, 0)), keys=2):
    settings, follows = np.array([setting] * 2, np.float32), np.array(follows, np.int32)
    MACHINE.read(
        zeros(*logits), first, settings, zeros(keys, dtype=np.uint64), follows, zeros(2, dtype=np.int32), zeros(2, 2)
    )


def restrict_to(allowed=5):
    _core.restrict_to(zeros(5), zeros(allowed, dtype=bool))


def move(pages=(0,), sources=(1,), first=0):
    transformer().move(np.array(pages, np.int32), np.array(sources, np.int32), first)


def multiply(x=(1, 8), out=(1, 32), norm=8):
    MACHINE.multiply(matrix(), zeros(*x), zeros(*out), norm=zeros(norm))


def pack(weights=(32, 8), tiles=(1, 1, 2048), scales=32):
    MACHINE.pack(zeros(*weights), zeros(*tiles, dtype=np.uint8), zeros(scales))


def int8_matrix(tiles=(1, 1, 2048), scales=32, bias=32, inputs=8):
    _core.Matrix(zeros(*tiles, dtype=np.uint8), zeros(scales), zeros(bias), inputs)


def rank(tokens=(1, 2), logprobs=(1, 2)):
    MACHINE.rank(zeros(1, 5), zeros(*tokens, dtype=np.int32), zeros(*logprobs))


def inject(kv=(1, 8), slot=0):
    transformer().inject(np.array([(0, slot, 1, 0, 0, 0)]), zeros(1, dtype=np.int32), zeros(*kv))


def refiner(by_length=(3, 4, 8), by_probability=(3, 8), path=24, mlp=8, norm=8, gate=32, shortlist=5):
    tables, steps = (zeros(*by_length), zeros(*by_probability)), [(zeros(8), matrix(), matrix(inputs=mlp))]
    ends = (matrix(gate), matrix(), zeros(shortlist, dtype=np.int32))
    return _core.Refiner(MACHINE, *tables, matrix(inputs=path), steps, zeros(norm), 1, *ends)


def refine(slot=8, before=(1, 8), embedded=None, guesses=((7, 3, 0.5),), named=5, memories=(1, 8)):
    embedded = zeros(*(embedded or (1 + len(guesses), 8)))
    refiner().refine(zeros(slot), zeros(*before), embedded, [guesses], named, zeros(*memories))


def machine(kernels="portable", threads=1):
    _core.Machine(kernels, threads)


FAULTS = {
    machine: {"kernels": ["abacus"], "threads": [0, 10**6]},
    int8_matrix: {
        "tiles": [(1, 2, 2048), (1, 1, 1024), (0, 1, 2048), (1, 2048)],
        "scales": [31],
        "bias": [33],
        "inputs": [0, 65],
    },
    pack: {"weights": [(31, 8), (32, 0)], "tiles": [(1, 1, 2047)], "scales": [16]},
    multiply: {"x": [(1, 9), (0, 8)], "out": [(2, 32), (1, 33), (1, 0)], "norm": [7]},
    transformer: {
        "heads": [0, 3, 2**30],
        "kv_heads": [0, 3],
        "frequencies": [(1, 1, 1)],
        "norm": [7],
        "out_inputs": [9],
        "width": [17],
        "rank": [33],
        "span": [0],
        "cache": [(2, 1, 1, 5), (2, 1)],
    },
    experts: {
        "router_inputs": [9],
        "preferences": [3],
        "widths": [(), (8, 8, 8, 7), (17,) * 4],
        "chosen": [0, 3],
        "groups": [0, 3, 4],
        "chosen_groups": [0, 3],
    },
    forward: {
        "row": [
            (-1, 0, 1, 0, 0),
            (0, 32, 1, 0, 0),
            (0, -1, 1, 0, 0),
            (0, 0, 33, 0, 0),
            (0, 0, 0, 0, 0),
            (0, 0, 2**63 - 1, 2, 0),
            (0, 0, 1, 1 << 31, 0),
            (0, 0, 1, -1, 0),
            (0, 0, 1, 0, 1),
            (0, 0, 1, 0, -1),
            (0, 0, 1, 0),
        ],
        "pages": [(2,), (-1,), ()],
        "x": [(2, 8), (1, 7)],
        "hidden_layers": [(1,), (-1,)],
        "states": [(1, 1, 8)],
    },
    inject: {"kv": [(1, 7), (2, 8)], "slot": [32]},
    move: {"pages": [(2,), ()], "sources": [(32,), (-1,)], "first": [32, -1]},
    read: {
        "logits": [(3, 5), (2, 0)],
        "first": [1, -1],
        "setting": [(-1, 0, 1, 0, 0), (np.nan, 0, 1, 0, 0), (1, -1, 1, 0, 0), (1, 0, 2, 0, 0), (1, 0, 1, 2, 0)],
        "follows": [((0, 0), (0, 0)), ((-1, 0), (5, 0)), ((-1, 0),)],
        "keys": [1],
    },
    refiner: {
        "by_length": [(3, 0, 8), (3, 4, 9)],
        "by_probability": [(2, 8)],
        "path": [16],
        "mlp": [17],
        "norm": [7],
        "gate": [64],
        "shortlist": [0, 33],
    },
    refine: {
        "slot": [7],
        "before": [(2, 8)],
        "embedded": [(1, 8), (2, 7)],
        "guesses": [[(7, 4, 0.5)], [(7, -1, 0.5)], [(7, 1, 0.1)] * 4],
        "named": [0, 6],
        "memories": [(1, 9)],
    },
    restrict_to: {"allowed": [4, 6]},
    rank: {"tokens": [(1, 6), (2, 2), (1, 0)], "logprobs": [(1, 3)]},
}


@pytest.mark.parametrize("call", FAULTS, ids=lambda call: call.__name__)
def test_each_faulty_argument_is_refused(call):
    call()
    for name, values in FAULTS[call].items():
        for value in values:
            with pytest.raises(ValueError, match=r"\w+ \w+"):
                call(**{name: value})


def test_an_output_is_never_written_through_a_copy():
    with pytest.raises(TypeError):
        MACHINE.multiply(matrix(), zeros(1, 8), zeros(1, 32, dtype=np.float64))


@pytest.mark.parametrize("token", [-1, 259])
def test_a_token_outside_the_vocabulary_is_refused(token, open_runtime):
    with pytest.raises(IndexError):
        open_runtime().backend.run([Segment([0], [Row(token, 0, 0, 1)], [LogitsRequest(0)])])
