import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]
_Pair = tuple[Matrix, Matrix]
_Batch = tuple[NDArray[np.int64], _Indices, _Indices]  # rows, pages, and pages for windows

TILE: int
PANEL: int
GROUP: int
PAGE: int
GROUP_BYTES: dict[str, int]
ADAPTED: int
NO_LOGITS: int
DENOISING: int

def kernels() -> list[str]: ...
def head_elements(head_dim: int, /) -> int: ...
def gumbel(key: int, token: int) -> float: ...
def restrict_to(logits: _Floats, allowed: NDArray[np.bool_]) -> None: ...

class Emit(enum.Enum):
    STORE = 0
    ADD = 1
    SWIGLU = 2
    GEGLU = 3

class Schedule(enum.Enum):
    UNAIDED = 0
    AHEAD = 1
    NEXT_TILE = 2
    EXPANDED = 3

class Matrix:
    def __init__(self, tiles: NDArray[Any], scales: _Floats | None, bias: _Floats | None, inputs: int) -> None: ...

class Machine:
    def __init__(self, kernels: str, threads: int) -> None: ...
    def schedule_by_rows(self, weights: str, schedules: Sequence[Schedule]) -> None: ...
    def schedules(self, weights: str) -> list[Schedule]: ...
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

class Kv(enum.Enum):
    OWN = 0
    TIED = 1
    BORROWED = 2

class Rope:
    def __init__(self, frequencies: Sequence[float], scale: float) -> None: ...

class QueryGrowth:
    def __init__(self, beta: float, span: int) -> None: ...

class Shape:
    def __init__(
        self,
        hidden: int,
        eps: float,
        ropes: Sequence[Rope],
        query_growth: QueryGrowth,
        gelu: bool = False,
        layer_embedding: int = 0,
    ) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        cache: NDArray[Any],
        scale: float | None = None,
        rope: int = -1,
        query_norm: _Floats | None = None,
        key_norm: _Floats | None = None,
        value_norm: bool = False,
        window: int = 0,
        kv: Kv = ...,
        gated: bool = False,
    ) -> None: ...

class DeltaRule:
    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        rates: Matrix,
        convolution: _Floats,
        decay_shifts: _Floats,
        decay_rates: _Floats,
        norm: _Floats,
        states: _Floats,
    ) -> None: ...

class Experts:
    def __init__(
        self,
        router: Matrix,
        preferences: _Floats | None,
        mlps: Sequence[_Pair],
        chosen: int,
        groups: int,
        chosen_groups: int,
        scale: float,
        normalised: bool = True,
        mlp_gate: Matrix | None = None,
        apart: tuple[_Floats, _Floats, _Floats, _Floats, _Floats] | None = None,
    ) -> None: ...

class Layer:
    def __init__(
        self,
        mixer_norm: _Floats,
        inward: Matrix,
        mixer: Attention | DeltaRule,
        out: Matrix,
        mlp_norm: _Floats,
        mlp: _Pair | None = None,
        experts: Experts | None = None,
        adapter: _Pair | None = None,
        after_mixer_norm: _Floats | None = None,
        after_mlp_norm: _Floats | None = None,
        embedding: tuple[Matrix, Matrix, _Floats] | None = None,
        scale: float = 1,
        canvas_scale: float = 1,
    ) -> None: ...

class Transformer:
    def __init__(self, machine: Machine, shape: Shape, layers: Sequence[Layer]) -> None: ...
    @property
    def record_width(self) -> int: ...
    def forward(
        self,
        batch: _Batch,
        x: _Floats,
        hidden_layers: _Indices,
        hidden_states: _Floats,
        layer_embeddings: _Floats | None = None,
        states: _Indices | None = None,
        record: _Floats | None = None,
    ) -> None: ...
    def attend(self, batch: _Batch, layer: int, projected: _Floats, out: _Floats) -> None: ...
    def inject(self, batch: _Batch, kv: _Floats) -> None: ...
    def move(self, pages: _Indices, window_pages: _Indices, sources: _Indices, first: int) -> None: ...
    def replay(self, record: _Floats, source: int, target: int) -> None: ...
