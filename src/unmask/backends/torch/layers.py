"""A transformer layer as plain functions of named tensors. Callers supply the attention."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unmask.backends.torch.products import Activation, Weights, by_expert, gated, linear, linears
from unmask.families.architecture import Architecture, Experts, LayerSpec, Rope

__all__ = ["Weights", "linear"]

Turn = tuple[Tensor, Tensor]  # cosines and sines, [rows, 1, pairs]
# Layer, queries, keys, values: each [rows, heads, head_dim]. A layer that reads another's gives no keys and values.
Attend = Callable[..., Tensor]
# Layer, and each row's channels, strengths and decays. Gives what it recalls: [rows, value heads, value_dim].
Recur = Callable[[int, Tensor], Tensor]

ACTIVATIONS: dict[str, Activation] = {"silu": functional.silu, "gelu": partial(functional.gelu, approximate="tanh")}


class Traits(NamedTuple):
    """What a layer needs of a pass beside attention, where the architecture has a use for it."""

    query_scale: Tensor | None = None  # for each row
    adapter_scale: Tensor | None = None
    layer_embedding: Tensor | None = None  # this layer's share of `layer_embeddings`
    recur: Recur | None = None


_PLAIN = Traits()


def unit_rows(x: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def norm(weights: Weights, name: str, x: Tensor, eps: float) -> Tensor:
    return unit_rows(x, eps) * weights[f"{name}.weight"]


def embed(weights: Weights, tokens: Tensor, shape: Architecture) -> Tensor:
    x = weights["embed.weight"][tokens]
    return x if shape.embedding_scale == 1 else x * shape.embedding_scale


def layer_embeddings(weights: Weights, tokens: Tensor, x: Tensor, shape: Architecture) -> Tensor:
    """[rows, layers, width], from the tokens and what `embed` made of them."""
    size = (shape.layers, shape.layer_embedding)
    projected = linear(weights, "layer_projection", x).unflatten(-1, size) * shape.hidden**-0.5
    looked_up = weights["layer_embed.weight"][tokens].unflatten(-1, size) * shape.layer_embedding**0.5
    return (norm(weights, "layer_projection_norm", projected, shape.eps) + looked_up) * 0.5**0.5


def mlp(weights: Weights, layer: str, x: Tensor, eps: float, activation: Activation = functional.silu) -> Tensor:
    return gated(weights, layer, norm(weights, f"{layer}.mlp_norm", x, eps), activation)


def _feed_forward(weights: Weights, layer: str, x: Tensor, shape: Architecture, spec: LayerSpec) -> Tensor:
    activation = ACTIVATIONS[shape.activation]
    if not (experts := spec.experts):
        return mlp(weights, layer, x, shape.eps, activation)

    def normed(name: str, own: Tensor = x) -> Tensor:
        return norm(weights, f"{layer}.{name}", own, shape.eps)

    inputs = normed("mlp_norm")
    if experts.apart:
        routing = normed("router_norm") * shape.hidden**-0.5
        routed = _routed(weights, layer, routing, normed("experts_norm"), experts, activation)
        shared = gated(weights, layer, inputs, activation)
        return normed("after_shared_norm", shared) + normed("after_experts_norm", routed)
    routed = _routed(weights, layer, inputs, inputs, experts, activation)
    if not spec.mlp:
        return routed
    shared = gated(weights, layer, inputs, activation)
    return routed + (shared * linear(weights, f"{layer}.mlp_gate", inputs).sigmoid() if experts.gates_mlp else shared)


def _routed(
    weights: Weights, layer: str, routing: Tensor, x: Tensor, experts: Experts, activation: Activation
) -> Tensor:
    outputs = linear(weights, f"{layer}.router", routing.float())
    if experts.scores == "softmax":
        scores = merits = outputs.softmax(1)
    else:
        scores = outputs.sigmoid()
        by_group = (scores + weights[f"{layer}.router.preference"]).unflatten(1, (experts.groups, -1))
        worst = by_group.topk(2).values.sum(2).topk(experts.groups - experts.chosen_groups, largest=False).indices
        merits = by_group.scatter(1, worst[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(1)
    chosen = merits.topk(experts.chosen).indices
    shares = scores.gather(1, chosen)
    shares = experts.scale * shares / (shares.sum(1, keepdim=True) + 1e-20 if experts.normalised else 1)
    if experts.apart:
        shares = shares * weights[f"{layer}.router.expert_weights"][chosen]
    return (by_expert(weights, f"{layer}.experts", x, chosen, activation) * shares[..., None]).sum(1).to(x.dtype)


def turn_at(rope: Rope, positions: Tensor) -> Turn:
    return turn_by(torch.tensor(rope.frequencies, device=positions.device), rope.scale, positions)


def turn_by(frequencies: Tensor, scale: float, positions: Tensor) -> Turn:
    angles = positions.float()[:, None, None] * frequencies
    return angles.cos() * scale, angles.sin() * scale


def finish_heads(weights: Weights, name: str, x: Tensor, shape: Architecture, turn: Turn | None) -> Tensor:
    """Splits projected queries or keys into heads, and applies their norm and the rotary embedding."""
    return _finished(weights, name, x.unflatten(-1, (-1, shape.head_dim)), shape.eps, turn)


def _finished(weights: Weights, name: str, heads: Tensor, eps: float, turn: Turn | None) -> Tensor:
    if f"{name}_norm.weight" in weights:
        heads = norm(weights, f"{name}_norm", heads, eps)
    if turn is None:
        return heads
    cos, sin = turn
    pairs = cos.shape[-1]
    a, b, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(heads.dtype)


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
    """`turn` is that of the layer's own rope. `attend` applies its window, and the architecture's `score_scale`."""
    layer = f"layers.{index}"
    spec = shape.specs[index]

    def after(name: str, branch: Tensor) -> Tensor:
        return norm(weights, f"{layer}.after_{name}_norm", branch, shape.eps) if spec.post_norms else branch

    normed = norm(weights, f"{layer}.attention_norm", x, shape.eps)
    if spec.recurrence:
        mixed = _recall(weights, index, normed, shape, traits)
    else:
        mixed = _attend(weights, index, normed, shape, turn if spec.rotary else None, attend, traits)
    x = x + after("attention", linear(weights, f"{layer}.out", mixed))
    if traits.adapter_scale is not None:
        narrow = linear(weights, f"{layer}.adapter_in", mixed) * traits.adapter_scale.to(x.dtype)
        x = x + linear(weights, f"{layer}.adapter_out", narrow)
    x = x + after("mlp", _feed_forward(weights, layer, x, shape, spec))
    if traits.layer_embedding is not None:
        gates = ACTIVATIONS[shape.activation](linear(weights, f"{layer}.embedding_gate", x))
        branch = linear(weights, f"{layer}.embedding_out", gates * traits.layer_embedding)
        x = x + norm(weights, f"{layer}.after_embedding_norm", branch, shape.eps)
    return x * weights[f"{layer}.output.scale"] if spec.scaled else x


def _attend(
    weights: Weights, index: int, x: Tensor, shape: Architecture, turn: Turn | None, attend: Attend, traits: Traits
) -> Tensor:
    layer = f"layers.{index}"
    spec = shape.specs[index]
    head_dim = spec.heads.head_dim if spec.heads else shape.head_dim
    parts = [part for part in ("q", "k", "v") if f"{layer}.{part}.weight" in weights]
    queries, *others = linears(weights, layer, parts, x)
    queries, gates = queries.unflatten(-1, (shape.heads, -1)).tensor_split([head_dim], dim=-1)
    queries = _finished(weights, f"{layer}.q", queries, shape.eps, turn)
    if traits.query_scale is not None:
        queries = queries * traits.query_scale.to(x.dtype)
    if others:
        keys = _finished(weights, f"{layer}.k", others[0].unflatten(-1, (-1, head_dim)), shape.eps, turn)
        values = others[-1].unflatten(-1, (-1, head_dim))
        attended = attend(index, queries, keys, unit_rows(values, shape.eps) if spec.value_norm else values)
    else:
        attended = attend(index, queries, None, None)
    return (attended * gates.sigmoid() if spec.gated else attended).flatten(-2)


def _recall(weights: Weights, index: int, x: Tensor, shape: Architecture, traits: Traits) -> Tensor:
    assert traits.recur
    layer = f"layers.{index}"
    *inputs, gates = linears(weights, layer, ("mixed", "strength", "decay", "out_gate"), x)
    recalled = traits.recur(index, torch.cat(inputs, dim=-1)).to(x.dtype)
    return norm(weights, f"{layer}.recalled_norm", recalled, shape.eps).flatten(-2) * functional.silu(gates)


def logits(weights: Weights, x: Tensor, eps: float, cap: float | None = None) -> Tensor:
    raw = linear(weights, "head", norm(weights, "norm", x, eps)).float()
    return cap * torch.tanh(raw / cap) if cap else raw
