"""A transformer layer as plain functions of named tensors. Callers supply the attention."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unmask.families.architecture import Architecture, Experts, Rope

Weights = Mapping[str, Tensor]
Turn = tuple[Tensor, Tensor]  # cosines and sines, [rows, 1, pairs]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, queries, keys, values: each [rows, heads, head_dim]


class Traits(NamedTuple):
    """A factor for each row, where the architecture has a use for one."""

    query_scale: Tensor | None = None
    adapter_scale: Tensor | None = None


_PLAIN = Traits()


def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    y = functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))
    if (inward := weights.get(f"{name}.inward")) is None:
        return y
    return torch.addmm(y, x @ inward.T, weights[f"{name}.outward"].T)  # a low-rank change that is being trained


def unit_rows(x: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def norm(weights: Weights, name: str, x: Tensor, eps: float) -> Tensor:
    return unit_rows(x, eps) * weights[f"{name}.weight"]


def mlp(weights: Weights, layer: str, x: Tensor, eps: float, experts: Experts | None = None) -> Tensor:
    x = norm(weights, f"{layer}.mlp_norm", x, eps)
    shared = _swiglu(weights, layer, x)
    return shared + _routed(weights, layer, x, experts) if experts else shared


def _swiglu(weights: Weights, name: str, x: Tensor) -> Tensor:
    inner = functional.silu(linear(weights, f"{name}.gate", x)) * linear(weights, f"{name}.up", x)
    return linear(weights, f"{name}.down", inner)


def _routed(weights: Weights, layer: str, x: Tensor, experts: Experts) -> Tensor:
    scores = linear(weights, f"{layer}.router", x.float()).sigmoid()
    by_group = (scores + weights[f"{layer}.router.preference"]).unflatten(1, (experts.groups, -1))
    worst = by_group.topk(2).values.sum(2).topk(experts.groups - experts.chosen_groups, largest=False).indices
    eligible = by_group.scatter(1, worst[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf)
    chosen = eligible.flatten(1).topk(experts.chosen).indices
    shares = scores.gather(1, chosen)
    shares = experts.scale * shares / (shares.sum(1, keepdim=True) + 1e-20)

    # Each expert runs once, on all the rows that chose it.
    order = chosen.flatten().argsort()
    batches = x[order // experts.chosen].split(chosen.flatten().bincount().tolist())
    outputs = [_swiglu(weights, f"{layer}.experts.{index}", rows) for index, rows in enumerate(batches) if len(rows)]
    by_row = torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape)
    return (by_row * shares[..., None]).sum(1).to(x.dtype)


def turn_at(rope: Rope, positions: Tensor) -> Turn:
    angles = positions.float()[:, None, None] * torch.tensor(rope.frequencies, device=positions.device)
    return angles.cos() * rope.scale, angles.sin() * rope.scale


def finish_heads(weights: Weights, name: str, x: Tensor, shape: Architecture, turn: Turn | None) -> Tensor:
    """Splits projected queries or keys into heads, and applies their norm and the rotary embedding."""
    x = x.unflatten(-1, (-1, shape.head_dim))
    if f"{name}_norm.weight" in weights:
        x = norm(weights, f"{name}_norm", x, shape.eps)
    if turn is None:
        return x
    cos, sin = turn
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, shape.head_dim - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def keys_and_values(
    weights: Weights, layer: str, x: Tensor, shape: Architecture, turn: Turn | None
) -> tuple[Tensor, Tensor]:
    keys = finish_heads(weights, f"{layer}.k", linear(weights, f"{layer}.k", x), shape, turn)
    return keys, linear(weights, f"{layer}.v", x).unflatten(-1, (-1, shape.head_dim))


def row_traits(shape: Architecture, positions: Tensor, adapted: Tensor | None) -> Traits:
    scaling = shape.query_scaling
    adapter = shape.adapter
    return Traits(
        1 + scaling.beta * torch.log1p((positions // scaling.span).float())[:, None, None] if scaling else None,
        adapter.scale * adapted[:, None] if adapter and adapted is not None else None,
    )


def run_layer(
    weights: Weights, index: int, x: Tensor, shape: Architecture, turn: Turn, attend: Attend, traits: Traits = _PLAIN
) -> Tensor:
    layer = f"layers.{index}"
    spec = shape.specs[index]
    own_turn = turn if spec.rotary else None
    normed = norm(weights, f"{layer}.attention_norm", x, shape.eps)
    queries = finish_heads(weights, f"{layer}.q", linear(weights, f"{layer}.q", normed), shape, own_turn)
    if traits.query_scale is not None:
        queries = queries * traits.query_scale.to(x.dtype)
    attended = attend(index, queries, *keys_and_values(weights, layer, normed, shape, own_turn)).flatten(-2)
    x = x + linear(weights, f"{layer}.out", attended)
    if traits.adapter_scale is not None:
        narrow = linear(weights, f"{layer}.adapter_in", attended) * traits.adapter_scale.to(x.dtype)
        x = x + linear(weights, f"{layer}.adapter_out", narrow)
    return x + mlp(weights, layer, x, shape.eps, spec.experts)


def logits(weights: Weights, x: Tensor, eps: float) -> Tensor:
    return linear(weights, "head", norm(weights, "norm", x, eps)).float()
