"""Gemma 4, dense or with experts: five layers with a window for each that sees everything, with larger heads.

The small ones give each layer an embedding of its own, and their later layers read earlier ones' keys and values.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from unmask.families.architecture import Architecture, Heads, LayerSpec, Rope
from unmask.families.config import Config
from unmask.families.layout import (
    Layout,
    Names,
    layer_types,
    softmax_experts,
    usual_architecture,
    usual_layout,
)
from unmask.families.rope import base_frequencies, read_rope
from unmask.families.source import ModelFiles
from unmask.families.text_model import end_tokens, fitting, text_config

CLASSES = [f"Gemma4{kind}For{task}" for kind in ("", "Unified") for task in ("CausalLM", "ConditionalGeneration")]

NAMES = Names(
    modules={
        "after_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "after_mlp_norm": "post_feedforward_layernorm",
        "router": "router.proj",
        "experts_norm": "pre_feedforward_layernorm_2",
        "after_shared_norm": "post_feedforward_layernorm_1",
        "after_experts_norm": "post_feedforward_layernorm_2",
        "embedding_gate": "per_layer_input_gate",
        "embedding_out": "per_layer_projection",
        "after_embedding_norm": "post_per_layer_input_norm",
    },
    tensors={
        "router_norm.weight": "router.scale",
        "router.expert_weights": "router.per_expert_scale",
        "output.scale": "layer_scalar",
    },
    inputs={
        "layer_embed": "embed_tokens_per_layer",
        "layer_projection": "per_layer_model_projection",
        "layer_projection_norm": "per_layer_projection_norm",
    },
    experts="experts",
    stacked=True,
)

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_ASSUMED = {"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True, "rope_parameters": _ROPES}
_ASSUMED_IF_FIRST = {"hidden_size_per_layer_input": 256, "sliding_window": 512, "max_position_embeddings": 131072}
_ASSUMED_IF_UNIFIED = {"sliding_window": 1024, "max_position_embeddings": 262144}


def layout(source: ModelFiles) -> Layout:
    assumed = _ASSUMED_IF_UNIFIED if "Unified" in source.config.architecture else _ASSUMED_IF_FIRST
    config = text_config(source.config).with_defaults(**_ASSUMED, **assumed)
    own = architecture(config)
    usual = replace(usual_layout(config, own, NAMES), end_tokens=[*end_tokens(config), *source.tokens.find("<turn|>")])
    # The first releases hold keys' and values' weights even for the layers that have no use for them.
    borrowing = (index for index, spec in enumerate(own.specs) if not spec.stores_kv)
    spare = [
        f"layers.{index}.self_attn.{name}.weight" for index in borrowing for name in ("k_proj", "v_proj", "k_norm")
    ]
    return fitting(usual, config, NAMES, spare)


def architecture(config: Config) -> Architecture:
    config = config.with_defaults(**_ASSUMED)
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", None, "vision")  # else finished text could not be cached
    config.expect("attn_logit_softcapping", None)
    layer_embedding = config.size("hidden_size_per_layer_input", 0, least=0, most=4096)
    if layer_embedding:
        config.expect("vocab_size_per_layer_input", config.size("vocab_size"))
    usual = usual_architecture(
        config.overridden(layer_types=None, rope_parameters=None),
        biased=["q", "k", "v", "out"] if config.get("attention_bias") else [],
    )
    return replace(
        usual,
        specs=_specs(config, usual),
        rope=_rope(config, _SLIDING, usual.head_dim),
        activation="gelu",
        embedding_scale=math.sqrt(usual.hidden),
        score_scale=1.0,
        logit_cap=config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None,
        layer_embedding=layer_embedding,
    )


def _specs(config: Config, usual: Architecture) -> tuple[LayerSpec, ...]:
    pattern = [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(usual.layers)]
    kinds = [*layer_types(config, pattern, _SLIDING, _FULL)[:-1], _FULL]  # as the reference insists
    storing = usual.layers - config.size("num_kv_shared_layers", 0, least=0, most=usual.layers - 1)
    last_storing = {kind: index for index, kind in enumerate(kinds[:storing])}
    routed = config.get("enable_moe_block")
    experts = softmax_experts(config.spelt(num_experts_per_tok="top_k_experts"), usual.layers) if routed else None
    base = replace(
        usual.specs[0],
        experts=experts and replace(experts, apart=True),
        qk_norm=True,
        value_norm=True,
        post_norms=True,
        scaled=True,
    )
    specs: list[LayerSpec] = []
    for index, (kind, heads) in enumerate(zip(kinds, _heads(config, usual, kinds), strict=True)):
        window = config.size("sliding_window") if kind == _SLIDING else None
        spec = replace(base, heads=heads, window=window, keys_as_values=kind == _FULL and _shares_projection(config))
        if index >= storing:
            if kind not in last_storing or specs[last_storing[kind]].heads != heads:
                raise config.wrong("num_kv_shared_layers", "so few that each has an earlier layer of its kind")
            spec = replace(
                spec, kv_from=last_storing[kind], mlp=spec.mlp * (2 if config.get("use_double_wide_mlp") else 1)
            )
        specs.append(spec)
    return tuple(specs)


def _shares_projection(config: Config) -> bool:
    return bool(config.get("attention_k_eq_v"))


def _heads(config: Config, usual: Architecture, kinds: list[str]) -> list[Heads]:
    """Published configs have two `global` keys. Transformers saves them as a list of exceptions."""
    wide = {"head_dim": config.size("global_head_dim", 512)}
    if _shares_projection(config):
        wide["num_key_value_heads"] = config.size("num_global_key_value_heads", usual.kv_heads)
    implied = {str(index): wide for index, kind in enumerate(kinds) if kind == _FULL}
    listed = config.checked("per_layer_config", implied, dict[str, dict[str, Any]], "an object for each layer")
    exceptions = {key.lstrip("0") or "0": Config(own, config.origin) for key, own in listed.items()}
    unknown_layers = exceptions.keys() - set(map(str, range(len(kinds))))
    if unknown_layers or any(own.keys() - {"head_dim", "num_key_value_heads"} for own in listed.values()):
        raise config.unsupported("per_layer_config")

    heads = []
    for index, kind in enumerate(kinds):
        own = exceptions.get(str(index), Config({}, config.origin))
        head_dim = own.size("head_dim", usual.head_dim, most=4096)
        kv_heads = own.size("num_key_value_heads", usual.kv_heads)
        if usual.heads % kv_heads or head_dim % 2:
            raise config.wrong("num_attention_heads", "a multiple of each layer's key heads, whose size must be even")
        heads.append(Heads(kv_heads, head_dim, _rope(config, kind, head_dim)))
    return heads


def _rope(config: Config, kind: str, head_dim: int) -> Rope:
    rope = config.section("rope_parameters").section(kind).with_defaults(rope_theta=_ROPES[kind]["rope_theta"])
    if rope.get("rope_type") != "proportional":
        return read_rope(config.overridden(rope_parameters=rope.values), head_dim)[0]
    # The frequencies are those of a whole head, but only the first of its pairs turn.
    frequencies = base_frequencies(rope.number("rope_theta"), head_dim) / np.float32(rope.number("factor", 1))
    frequencies[int(rope.number("partial_rotary_factor", 1) * head_dim // 2) :] = 0
    return Rope(tuple(frequencies.tolist()))
