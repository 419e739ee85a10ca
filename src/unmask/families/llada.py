"""LLaDA 8B and 1.5: a Llama under OLMo's names, in which every place sees every other."""

from dataclasses import replace

from unmask.families.architecture import Diffusion
from unmask.families.layout import Layout, Names, usual_architecture, usual_layout
from unmask.families.source import ModelFiles

KEYS = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "mlp_hidden_size",
    "vocab_size": "embedding_size",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
    "hidden_act": "activation_type",
}
_NAMES = Names(
    embedding="model.transformer.wte",
    layers="model.transformer.blocks",
    norm="model.transformer.ln_f",
    head="model.transformer.ff_out",
    modules={
        "attention_norm": "attn_norm",
        "q": "q_proj",
        "k": "k_proj",
        "v": "v_proj",
        "out": "attn_out",
        "mlp_norm": "ff_norm",
        "gate": "ff_proj",
        "up": "up_proj",
        "down": "ff_out",
    },
)
# The config has switches for other networks, and most of these are not what its code assumes when they are left out.
_ASSUMED = {"block_type": "sequential", "layer_norm_type": "default", "activation_type": "swiglu", "rope": False}
REQUIRED = {"block_type": "llama", "layer_norm_type": "rms", "rope": True, "layer_norm_with_affine": True}
_OFF = (
    *("alibi", "attention_layer_norm", "input_emb_norm", "scale_logits", "multi_query_attention", "clip_qkv"),
    *("include_bias", "include_qkv_bias", "bias_for_layer_norm"),
)


def layout(source: ModelFiles) -> Layout:
    config = source.config.spelt(**KEYS).with_defaults(
        **_ASSUMED, rms_norm_eps=1e-5, weight_tying=True, embedding_size=source.config.get("vocab_size")
    )
    for key, value in (REQUIRED | dict.fromkeys(_OFF, False) | {"block_group_size": 1}).items():
        config.expect(key, value)
    architecture = replace(
        usual_architecture(config), diffusion=Diffusion("llada", "full", source.mask("<|mdm_mask|>"))
    )
    return replace(usual_layout(config, architecture, _NAMES), end_tokens=source.tokens.find("<|eot_id|>"))
