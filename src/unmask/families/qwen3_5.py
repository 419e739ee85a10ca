"""Qwen 3.5 and 3.6, dense or with experts: three gated delta-rule layers for each layer of gated attention."""

from collections.abc import Iterable
from dataclasses import replace

from unmask.families.architecture import Architecture, DeltaRule
from unmask.families.config import Config
from unmask.families.layout import Layout, Names, layer_types, softmax_experts, usual_architecture, usual_layout
from unmask.families.rope import rope_section
from unmask.families.source import ModelFiles
from unmask.families.text_model import end_tokens, fitting, text_config

CLASSES = [f"Qwen3_5{kind}For{task}" for kind in ("", "Moe") for task in ("CausalLM", "ConditionalGeneration")]

_MODULES = {
    "mixed": "linear_attn.in_proj_qkv",
    "out_gate": "linear_attn.in_proj_z",
    "strength": "linear_attn.in_proj_b",
    "decay": "linear_attn.in_proj_a",
    "convolution": "linear_attn.conv1d",
    "recalled_norm": "linear_attn.norm",
    "router": "mlp.gate",
    "mlp_gate": "mlp.shared_expert_gate",
}
_SHARED_EXPERT = {module: f"mlp.shared_expert.{module}_proj" for module in ("gate", "up", "down")}
_TENSORS = {"decay.shift": "linear_attn.dt_bias", "decay.log_rate": "linear_attn.A_log"}


def layout(source: ModelFiles) -> Layout:
    config = text_config(source.config).with_defaults(head_dim=256, max_position_embeddings=32768)
    architecture = _architecture(config, routed="Moe" in source.config.architecture)
    own = names(architecture)
    usual = usual_layout(config, architecture, own)
    ends = [*end_tokens(config), *source.tokens.find("<|im_end|>")]
    return fitting(replace(usual, offsets=norm_offsets(usual.locations), end_tokens=ends), config, own)


def names(architecture: Architecture) -> Names:
    class HybridNames(Names):
        def of(self, layer: int, tensor: str) -> str:
            if tensor == "out.weight" and architecture.specs[layer].recurrence:
                return f"{self.layers}.{layer}.linear_attn.out_proj.weight"
            return super().of(layer, tensor)

    return HybridNames(modules=_MODULES | (_SHARED_EXPERT if architecture.specs[0].experts else {}), tensors=_TENSORS)


def norm_offsets(tensors: Iterable[str]) -> dict[str, float]:
    """All norms but the recurrence's are stored less 1."""
    return {name: 1.0 for name in tensors if name.endswith("norm.weight") and "recalled" not in name}


def _architecture(config: Config, routed: bool) -> Architecture:
    config.expect("attn_output_gate", True)
    config.expect("output_gate_type", "swish", "silu")
    config.expect("mlp_only_layers", [])
    config.expect("norm_topk_prob", True)
    share = rope_section(config).number("partial_rotary_factor", config.number("partial_rotary_factor", 0.25))
    plain = config.overridden(layer_types=None, partial_rotary_factor=None)
    usual = usual_architecture(
        plain.spelt(intermediate_size="shared_expert_intermediate_size") if routed else plain,
        biased=["q", "k", "v", "out"] if config.get("attention_bias") else [],
        qk_norm=True,
        rotary_share=share,  # text gives all three axes of its multimodal rope the same position
    )
    experts = replace(softmax_experts(config, usual.layers), gates_mlp=True) if routed else None
    specs = {
        "full_attention": replace(usual.specs[0], experts=experts, gated=True),
        "linear_attention": replace(usual.specs[0], experts=experts, recurrence=_delta_rule(config)),
    }
    interval = config.size("full_attention_interval", 4)
    pattern = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(usual.layers)]
    return replace(usual, specs=tuple(specs[kind] for kind in layer_types(config, pattern, *specs)))


def _delta_rule(config: Config) -> DeltaRule:
    rule = DeltaRule(
        key_heads=config.size("linear_num_key_heads", 16, most=1024),
        value_heads=config.size("linear_num_value_heads", 32, most=1024),
        key_dim=config.size("linear_key_head_dim", 128, most=4096),
        value_dim=config.size("linear_value_head_dim", 128, most=4096),
        taps=config.size("linear_conv_kernel_dim", 4, least=2, most=64),
    )
    if rule.value_heads % rule.key_heads:
        raise config.wrong("linear_num_value_heads", "a multiple of linear_num_key_heads")
    return rule
