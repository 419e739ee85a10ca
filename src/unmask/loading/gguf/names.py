"""Where a GGUF file keeps each tensor. Unlike the hub's, its names are the same for every family."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from unmask.families.architecture import Architecture, LayerSpec
from unmask.families.layout import Layout, Location

ROPE_FACTORS = "rope_freqs.weight"

_OUTER = {
    "embed.weight": "token_embd.weight",
    "layer_embed.weight": "per_layer_token_embd.weight",
    "layer_projection.weight": "per_layer_model_proj.weight",
    "layer_projection_norm.weight": "per_layer_proj_norm.weight",
    "norm.weight": "output_norm.weight",
    "head.weight": "output.weight",
}
_MODULES = {
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "out": "attn_output",
    "after_attention_norm": "post_attention_norm",
    "mixed": "attn_qkv",
    "out_gate": "attn_gate",
    "strength": "ssm_beta",
    "decay": "ssm_alpha",
    "convolution": "ssm_conv1d",
    "recalled_norm": "ssm_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "after_mlp_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "mlp_gate": "ffn_gate_inp_shexp",
    "experts_norm": "pre_ffw_norm_2",
    "after_shared_norm": "post_ffw_norm_1",
    "after_experts_norm": "post_ffw_norm_2",
    "embedding_gate": "inp_gate",
    "embedding_out": "proj",
    "after_embedding_norm": "post_norm",
}
_IRREGULAR = {
    "decay.shift": "ssm_dt.bias",
    "decay.log_rate": "ssm_a",
    "router_norm.weight": "ffn_gate_inp.scale",
    "router.expert_weights": "ffn_down_exps.scale",
    "output.scale": "layer_output_scale.weight",
}
# Modules that a file may hold as one, row after row.
_FUSED = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v"), "attn_qkv"),
    **dict.fromkeys(("attn_qkv", "attn_gate"), "attn_qkv_gate"),
    **dict.fromkeys(("ssm_beta", "ssm_alpha"), "ssm_beta_alpha"),
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps"),
}


def gguf_layout(layout: Layout, held: Collection[str], blocks: int) -> Layout:
    """`layout`, for a file that holds those tensors. The converter has already added its offsets."""
    architecture = layout.architecture
    locations = {}
    rows: Counter[str] = Counter()
    queries_first = sorted(architecture.shapes().items(), key=lambda tensor: ".q." not in tensor[0])
    for name, shape in queries_first:
        stored = _OUTER.get(name) or _in_layer(architecture, name, held)
        locations[name] = Location(stored, shape, rows[stored])
        rows[stored] += shape[0]
    if _OUTER["head.weight"] not in held:
        locations["head.weight"] = locations["embed.weight"]
    unused = frozenset(_unused(architecture, held, blocks))
    return replace(layout, locations=locations, unused=unused, offsets={}, fitted_to=None)


def _in_layer(architecture: Architecture, name: str, held: Collection[str]) -> str:
    _, layer, tensor = name.split(".", 2)
    if tensor in _IRREGULAR:
        return f"blk.{layer}.{_IRREGULAR[tensor]}"
    *expert, module, kind = tensor.split(".")
    usual = f"{_MODULES[module]}_exps" if expert else _module(architecture.specs[int(layer)], module)
    other = f"blk.{layer}.{_FUSED.get(usual)}.{kind}"
    return other if other in held else f"blk.{layer}.{usual}.{kind}"


def _module(spec: LayerSpec, module: str) -> str:
    if module == "out" and spec.recurrence:
        return "ssm_out"
    if module == "mlp_norm" and (spec.recurrence or spec.gated):  # Qwen3.5's keeps its name from the hub
        return "post_attention_norm"
    if module in ("gate", "up", "down") and spec.experts and spec.experts.gates_mlp:
        return f"{_MODULES[module]}_shexp"
    return _MODULES[module]


def _unused(architecture: Architecture, held: Collection[str], blocks: int) -> Iterator[str]:
    yield ROPE_FACTORS
    heads = tuple(f"blk.{block}." for block in range(architecture.layers, blocks))  # that predict further tokens
    yield from (name for name in held if name.startswith(heads))
    for layer, spec in enumerate(architecture.specs):
        if spec.kv_from is not None:
            yield from (f"blk.{layer}.{module}.weight" for module in ("attn_k", "attn_v", "attn_k_norm"))
