"""Keeps adapters away from the directions in which the parent's ordinary text is loudest.

A few directions carry most of what enters each matrix. Left alone, an adapter follows its gradient into them, and
so disturbs every row. With them turned down, it learns from what sets rows apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DIRECTIONS = 64


class Damper(NamedTuple):
    directions: Tensor  # [inputs, count], orthonormal
    factors: Tensor  # that bring each down to the level of the last

    def apply(self, inward: Tensor, power: int = 1) -> Tensor:
        with torch.autocast(inward.device.type, enabled=False):  # this is a small difference of large terms
            return inward + (inward @ self.directions * (self.factors**power - 1)) @ self.directions.T


class _Listener(TorchFunctionMode):
    def __init__(self) -> None:
        self.inputs: dict[Tensor, list[Tensor]] = defaultdict(list)  # by the matrix that they were multiplied by

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:
            self.inputs[args[1]].append(args[0])
        return func(*args, **kwargs or {})


@torch.no_grad()
def dampers(matrices: Mapping[str, Tensor], passes: Iterable[object]) -> dict[str, Damper]:
    """Going through `passes` must run the parent on ordinary text."""
    with _Listener() as listener:
        list(passes)
    found = {}
    for name, matrix in matrices.items():
        rows = torch.cat(listener.inputs.pop(matrix)).float()
        torch.manual_seed(0)
        _, sizes, directions = torch.svd_lowrank(rows, max(1, min(_DIRECTIONS, min(rows.shape) // 8)))
        found[name] = Damper(directions, (sizes[-1] / sizes).clamp(min=1e-3))
    return found
