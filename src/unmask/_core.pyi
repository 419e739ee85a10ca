import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]
_Pair = tuple[Matrix, Matrix]

TILE: int
PANEL: int
GROUP: int
PAGE: int
GROUP_BYTES: dict[str, int]
ADAPTED: int
NO_LOGITS: int

def kernels() -> list[str]: ...
def head_elements(head_dim: int, /) -> int: ...
def gumbel(key: int, token: int) -> float: ...
def restrict_to(logits: _Floats, allowed: NDArray[np.bool_]) -> None: ...

class Emit(enum.Enum):
    STORE = 0
    ADD = 1
    SWIGLU = 2

class Prefetch(enum.Enum):
    NONE = 0
    AHEAD = 1
    NEXT_TILE = 2

class Matrix:
    def __init__(self, tiles: NDArray[Any], scales: _Floats | None, bias: _Floats | None, inputs: int) -> None: ...

class Machine:
    def __init__(self, kernels: str, threads: int) -> None: ...
    def prefetch_by_rows(self, prefetches: Sequence[Prefetch]) -> None: ...
    def pack(self, weights: _Floats, tiles: NDArray[np.uint8], scales: _Floats) -> None: ...
    def multiply(
        self, matrix: Matrix, x: _Floats, out: _Floats, emit: Emit = ..., norm: _Floats | None = None, eps: float = 0
    ) -> None: ...
    def read(
        self,
        logits: _Floats,
        first: int,
        settings: _Floats,
        keys: NDArray[np.uint64],
        follows: _Indices,
        samples: _Indices,
        stats: _Floats,
    ) -> None: ...
    def rank(self, logits: _Floats, tokens: _Indices, logprobs: _Floats) -> None: ...

class Refiner:
    def __init__(
        self,
        machine: Machine,
        by_length: _Floats,
        by_probability: _Floats,
        path: Matrix,
        steps: Sequence[tuple[_Floats, Matrix, Matrix]],
        norm: _Floats,
        eps: float,
        gate: Matrix,
        head: Matrix,
        shortlist: _Indices,
    ) -> None: ...
    def refine(
        self,
        slot: _Floats,
        before: _Floats | None,
        embedded: _Floats,
        guesses: Sequence[Sequence[tuple[int, int, float]]],
        named: int,
        memories: _Floats,
    ) -> list[dict[int, float]]: ...

class Shape:
    def __init__(
        self,
        hidden: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        eps: float,
        frequencies: Sequence[float],
        rotary_scale: float,
        query_growth: float = 0,
        query_span: int = 1,
    ) -> None: ...

class Experts:
    def __init__(
        self,
        router: Matrix,
        preferences: _Floats,
        mlps: Sequence[_Pair],
        chosen: int,
        groups: int,
        chosen_groups: int,
        scale: float,
    ) -> None: ...

class Layer:
    def __init__(
        self,
        attention_norm: _Floats,
        qkv: Matrix,
        query_norm: _Floats | None,
        key_norm: _Floats | None,
        out: Matrix,
        mlp_norm: _Floats,
        mlp: _Pair,
        adapter: _Pair | None,
        experts: Experts | None,
        rotary: bool = True,
    ) -> None: ...

class Transformer:
    def __init__(self, machine: Machine, shape: Shape, layers: Sequence[Layer], cache: NDArray[Any]) -> None: ...
    def forward(
        self, rows: NDArray[np.int64], pages: _Indices, x: _Floats, hidden_layers: _Indices, states: _Floats
    ) -> None: ...
    def inject(self, rows: NDArray[np.int64], pages: _Indices, kv: _Floats) -> None: ...
    def move(self, pages: _Indices, sources: _Indices, first: int) -> None: ...
