"""Hands the C++ core a layer's packed weights, as its spec says that they are used."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmask import _core
from unmask.backends.native.packing import Packed, matrix_of
from unmask.families.architecture import Architecture, DeltaRule, Experts, LayerSpec
from unmask.storage import Floats


class _Weights:
    """One layer's."""

    def __init__(self, packed: Packed, index: int, hidden: int) -> None:
        self.hidden = hidden
        self._packed = packed
        self._layer = f"layers.{index}"

    def __getitem__(self, name: str) -> Floats:
        return self._packed[f"{self._layer}.{name}"]

    def get(self, name: str) -> Floats | None:
        return self._packed.get(f"{self._layer}.{name}")

    def matrix(self, name: str, inputs: int | None = None) -> _core.Matrix:
        return matrix_of(self._packed, f"{self._layer}.{name}", inputs or self.hidden)

    def mlp(self, prefix: str, width: int) -> tuple[_core.Matrix, _core.Matrix]:
        return self.matrix(f"{prefix}gate_up"), self.matrix(f"{prefix}down", width)

    def number(self, name: str) -> float:
        return 1.0 if (own := self.get(name)) is None else float(own[0])


def core_shape(shape: Architecture) -> _core.Shape:
    scaling = shape.query_scaling
    return _core.Shape(
        shape.hidden,
        shape.eps,
        [_core.Rope(rope.frequencies, rope.scale) for rope in shape.ropes],
        _core.QueryGrowth(scaling.beta, scaling.span) if scaling else _core.QueryGrowth(0, 1),
        gelu=shape.activation == "gelu",
        layer_embedding=shape.layer_embedding,
    )


def core_layer(shape: Architecture, packed: Packed, index: int, cache: NDArray[Any]) -> _core.Layer:
    """`cache` is its share of the pages or of the states."""
    spec = shape.specs[index]
    weights = _Weights(packed, index, shape.hidden)
    rule = spec.recurrence
    mixed = rule.value_heads * rule.value_dim if rule else shape.heads * shape.heads_of(spec).head_dim
    adapter = embedding = None
    if shape.adapter:
        adapter = weights.matrix("adapter_in", mixed), weights.matrix("adapter_out", shape.adapter.rank)
    if shape.layer_embedding:
        out = weights.matrix("embedding_out", shape.layer_embedding)
        embedding = weights.matrix("embedding_gate"), out, weights["after_embedding_norm.weight"]
    return _core.Layer(
        mixer_norm=weights["attention_norm.weight"],
        inward=weights.matrix("qkv"),
        mixer=_delta_rule(rule, weights, cache) if rule else _attention(shape, spec, weights, cache),
        out=weights.matrix("out", mixed),
        mlp_norm=weights["mlp_norm.weight"],
        mlp=weights.mlp("", spec.mlp) if spec.mlp else None,
        experts=_experts(spec.experts, weights) if spec.experts else None,
        adapter=adapter,
        after_mixer_norm=weights.get("after_attention_norm.weight"),
        after_mlp_norm=weights.get("after_mlp_norm.weight"),
        embedding=embedding,
        scale=weights.number("output.scale"),
        canvas_scale=weights.number("canvas_output.scale"),
    )


def _attention(shape: Architecture, spec: LayerSpec, weights: _Weights, cache: NDArray[Any]) -> _core.Attention:
    heads = shape.heads_of(spec)
    own_kv = _core.Kv.TIED if spec.keys_as_values else _core.Kv.OWN
    return _core.Attention(
        shape.heads,
        heads.kv_heads,
        heads.head_dim,
        cache,
        scale=shape.score_scale,
        rope=shape.ropes.index(heads.rope) if spec.rotary else -1,
        query_norm=weights.get("q_norm.weight"),
        key_norm=weights.get("k_norm.weight"),
        value_norm=spec.value_norm,
        window=spec.window or 0,
        kv=own_kv if spec.stores_kv else _core.Kv.BORROWED,
        gated=spec.gated,
    )


def _delta_rule(rule: DeltaRule, weights: _Weights, states: Floats) -> _core.DeltaRule:
    return _core.DeltaRule(
        rule.key_heads,
        rule.value_heads,
        rule.key_dim,
        rule.value_dim,
        rates=weights.matrix("rates"),
        convolution=np.ascontiguousarray(weights["convolution.weight"].T),
        decay_shifts=weights["decay.shift"],
        decay_rates=np.exp(weights["decay.log_rate"]),
        norm=weights["recalled_norm.weight"],
        states=states,
    )


def _experts(experts: Experts, weights: _Weights) -> _core.Experts:
    apart = None
    if experts.apart:
        apart = (
            weights["router_norm.weight"] * np.float32(weights.hidden**-0.5),
            weights["experts_norm.weight"],
            weights["after_experts_norm.weight"],
            weights["after_shared_norm.weight"],
            weights["router.expert_weights"],
        )
    return _core.Experts(
        weights.matrix("router"),
        weights.get("router.preference"),
        [weights.mlp(f"experts.{expert}.", experts.mlp) for expert in range(experts.count)],
        experts.chosen,
        experts.groups,
        experts.chosen_groups,
        experts.scale,
        experts.normalised,
        mlp_gate=weights.matrix("mlp_gate") if experts.gates_mlp else None,
        apart=apart,
    )
