"""The C++ boundary refuses every shape and index that does not fit."""

import numpy as np
import pytest

from unmask import _core
from unmask.backends.interface import PAGE, LogitsRequest, Row, Segment

MACHINE = _core.Machine("portable", 2)
HEAD_ELEMENTS = _core.head_elements(4)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def matrix(outputs=32, inputs=8):
    return _core.Matrix(zeros(outputs // 32, inputs, 32), None, None, inputs)


def stack(mixer, inward=32, norm=8, out_inputs=8, span=1, frequencies=(1.0,), layer_embedding=0, **parts):
    layer = _core.Layer(zeros(norm), matrix(inward), mixer, matrix(inputs=out_inputs), zeros(8), **parts)
    shape = _core.Shape(8, 1e-5, [_core.Rope(frequencies, 1)], _core.QueryGrowth(0.1, span), False, layer_embedding)
    return _core.Transformer(MACHINE, shape, [layer])


def transformer(heads=2, kv_heads=1, width=8, rank=4, cache=(2, 1, HEAD_ELEMENTS), rope=0, window=5, **others):
    attention = _core.Attention(heads, kv_heads, 4, zeros(*cache), rope=rope, window=window)
    return stack(attention, mlp=(matrix(), matrix(inputs=width)), adapter=(matrix(), matrix(inputs=rank)), **others)


def recurrent(key_heads=1, value_dim=4, rates=32, convolution=(2, 12), decays=2, norm=4, states=(2, 140)):
    tensors = zeros(*convolution), zeros(decays), zeros(2), zeros(norm), zeros(*states)
    return stack(_core.DeltaRule(key_heads, 2, 2, value_dim, matrix(rates), *tensors))


def experts(router_inputs=8, preferences=4, widths=(8, 8, 8, 8), chosen=2, groups=2, chosen_groups=1, gate=32):
    mlps = [(matrix(), matrix(inputs=width)) for width in widths]
    routing = (chosen, groups, chosen_groups, 1)
    transformer(
        experts=_core.Experts(matrix(inputs=router_inputs), zeros(preferences), mlps, *routing, mlp_gate=matrix(gate))
    )


def indices(values):
    return np.array(values, np.int32)


def batch(rows, pages=(0,), window_pages=None):
    return np.array(rows), indices(pages), indices(pages if window_pages is None else window_pages)


def forward(row=(0, 0, 1, 0, 0), window_end=1, x=(1, 8), hidden_layers=(), states=None, **pages):
    states = zeros(*(states or (1, len(hidden_layers), 8)))
    transformer().forward(batch([(*row, 0, window_end)], **pages), zeros(*x), indices(hidden_layers), states)


def forward_embedded(width=4, embeddings=(1, 1, 4)):
    core = transformer(layer_embedding=width, embedding=(matrix(), matrix(inputs=4), zeros(8)))
    core.forward(batch([(0, 0, 1, 0, 0, 0, 1)]), zeros(1, 8), indices([]), zeros(1, 0, 8), zeros(*embeddings))


def forward_recurrent(second=(1, 1, 1), states=((0, 1),), record=(1, 64)):
    rows = batch([(0, 0, 1, 0, 0, 0, 1), (1, *second, 0, 0, 2)])
    recurrent().forward(rows, zeros(2, 8), indices([]), zeros(2, 0, 8), None, indices(states), zeros(*record))


def replay(record=(1, 64), source=0, target=1):
    recurrent().replay(zeros(*record), source, target)


def attend(layer=0, projected=(1, 16), out=(1, 8)):
    transformer().attend(batch([(0, 0, 1, 0, 0, 0, 1)]), layer, zeros(*projected), zeros(*out))


def read(logits=(2, 5), first=0, setting=(0, 0, 1, 0, 0), follows=((-1, 0), (0, 0)), keys=2):
    settings, follows = np.array([setting] * 2, np.float32), np.array(follows, np.int32)
    MACHINE.read(
        zeros(*logits), first, settings, zeros(keys, dtype=np.uint64), follows, zeros(2, dtype=np.int32), zeros(2, 2)
    )


def restrict_to(allowed=5):
    _core.restrict_to(zeros(5), zeros(allowed, dtype=bool))


def move(pages=(0,), sources=(1,), first=0):
    transformer().move(indices(pages), indices(pages), indices(sources), first)


def multiply(x=(1, 8), out=(1, 32), norm=8):
    MACHINE.multiply(matrix(), zeros(*x), zeros(*out), norm=zeros(norm))


def pack(weights=(32, 8), tiles=(1, 1, 2048), scales=32):
    MACHINE.pack(zeros(*weights), zeros(*tiles, dtype=np.uint8), zeros(scales))


def int8_matrix(tiles=(1, 1, 2048), scales=32, bias=32, inputs=8):
    _core.Matrix(zeros(*tiles, dtype=np.uint8), zeros(scales), zeros(bias), inputs)


def rank(tokens=(1, 2), logprobs=(1, 2)):
    MACHINE.rank(zeros(1, 5), zeros(*tokens, dtype=np.int32), zeros(*logprobs))


def inject(kv=(1, 8), slot=0):
    transformer().inject(batch([(0, slot, 1, 0, 0, 0, 1)]), zeros(*kv))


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
        "cache": [(2, 1, 5), (2, 1)],
        "rope": [1, -2],
        "window": [-1],
        "inward": [64],
    },
    recurrent: {
        "key_heads": [0, 3],
        "value_dim": [0, 5],
        "rates": [64],
        "convolution": [(2, 11), (0, 12), (3, 12)],
        "decays": [3],
        "norm": [3],
        "states": [(2, 139), (140,)],
    },
    forward_embedded: {"width": [5, -1], "embeddings": [(1, 1, 5), (2, 1, 4)]},
    forward_recurrent: {
        "second": [(2, 1, 2), (1, 1, 3), (1, 0, 3)],
        "states": [((0, 2),), ((-1, 0),), ((0, 1), (0, 1)), ((0,),)],
        "record": [(0, 64), (1, 63)],
    },
    replay: {"record": [(0, 64), (1, 63)], "source": [2], "target": [-1]},
    attend: {"layer": [1, -1], "projected": [(1, 15)], "out": [(2, 8)]},
    experts: {
        "router_inputs": [9],
        "preferences": [3],
        "widths": [(), (8, 8, 8, 7), (17,) * 4],
        "chosen": [0, 3],
        "groups": [0, 3, 4],
        "chosen_groups": [0, 3],
        "gate": [64],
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
        "window_pages": [(2,), (-1,), (0, 0)],
        "window_end": [-1, 2],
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


def test_a_page_is_as_long_on_both_sides():
    assert PAGE == _core.PAGE


def test_an_output_is_never_written_through_a_copy():
    with pytest.raises(TypeError):
        MACHINE.multiply(matrix(), zeros(1, 8), zeros(1, 32, dtype=np.float64))


@pytest.mark.parametrize("token", [-1, 259])
def test_a_token_outside_the_vocabulary_is_refused(token, open_runtime):
    with pytest.raises(IndexError):
        open_runtime().backend.run([Segment([0], [Row(token, 0, 0, 1)], [LogitsRequest(0)])])
