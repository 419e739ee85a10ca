"""A transformer layer as plain functions of named tensors. Callers supply the attention."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from unmask.checkpoint import Architecture, Rope

Weights = Mapping[str, Tensor]
Turn = tuple[Tensor, Tensor]  # cosines and sines, [rows, 1, pairs]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, queries, keys, values: each [rows, heads, head_dim]


def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def unit_rows(x: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def norm(weights: Weights, name: str, x: Tensor, eps: float) -> Tensor:
    return unit_rows(x, eps) * weights[f"{name}.weight"]


def mlp(weights: Weights, layer: str, x: Tensor, eps: float) -> Tensor:
    x = norm(weights, f"{layer}.mlp_norm", x, eps)
    inner = functional.silu(linear(weights, f"{layer}.gate", x)) * linear(weights, f"{layer}.up", x)
    return linear(weights, f"{layer}.down", inner)


def turn_at(rope: Rope, positions: Tensor) -> Turn:
    angles = positions.float()[:, None, None] * torch.tensor(rope.frequencies, device=positions.device)
    return angles.cos() * rope.scale, angles.sin() * rope.scale


def finish_heads(weights: Weights, name: str, x: Tensor, shape: Architecture, turn: Turn) -> Tensor:
    """Splits projected queries or keys into heads, and applies their norm and the rotary embedding."""
    x = x.unflatten(-1, (-1, shape.head_dim))
    if shape.qk_norm:
        x = norm(weights, f"{name}_norm", x, shape.eps)
    cos, sin = turn
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, shape.head_dim - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def run_layer(weights: Weights, index: int, x: Tensor, shape: Architecture, turn: Turn, attend: Attend) -> Tensor:
    layer = f"layers.{index}"
    normed = norm(weights, f"{layer}.attention_norm", x, shape.eps)
    queries, keys = (
        finish_heads(weights, name, linear(weights, name, normed), shape, turn) for name in (f"{layer}.q", f"{layer}.k")
    )
    values = linear(weights, f"{layer}.v", normed).unflatten(-1, (-1, shape.head_dim))
    x = x + linear(weights, f"{layer}.out", attend(index, queries, keys, values).flatten(-2))
    return x + mlp(weights, layer, x, shape.eps)
