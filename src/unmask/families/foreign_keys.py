"""Config keys by which other networks change the arithmetic without a tensor to show for it.

Configs are full of keys that mean nothing to inference, so an unknown key cannot be refused as such. These can.
"""

from unmask.families.config import Config
from unmask.families.rope import rope_section

# Each with the values that change nothing.
_KEYS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap", "clip_qkv"), (0,)),
    **dict.fromkeys(("attention_chunk_size", "query_pre_attn_scalar", "attention_multiplier", "scale_depth"), (0,)),
    **dict.fromkeys(("rope_local_base_freq", "no_rope_layers", "per_layer_config"), (0, [], {})),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "scale_emb"), (1,)),
    **dict.fromkeys(("logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("alibi", "rope_traditional", "parallel_attn", "use_parallel_residual"), (False,)),
    "llama_4_scaling_beta": (0,),
    "hidden_activation": ("silu", "swish"),
}
_CAUSAL_KEYS: dict[str, tuple[object, ...]] = {"is_causal": (True,), "use_bidirectional_attention": (False, "vision")}


def refuse_unread(config: Config, *, causal: bool) -> None:
    """Once a family has read the config: it implements only what it asked for."""
    text = config.section("text_config") if config.get("text_config") else config
    harmless = _KEYS | (_CAUSAL_KEYS if causal else {})
    for key in sorted(harmless.keys() - config.asked):
        for section in (text, rope_section(text)):
            section.expect(key, *harmless[key])
    if "sliding_window" not in config.asked and _has_window(text):
        raise text.unsupported("sliding_window")


def _has_window(config: Config) -> bool:
    if config.get("use_sliding_window") is False or not config.get("sliding_window"):
        return False
    return config.size("sliding_window") < config.size("max_position_embeddings", 2048)
