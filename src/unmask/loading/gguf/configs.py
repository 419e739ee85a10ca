"""A GGUF file's metadata, as the config.json of its family. The family then checks it like any other."""

from collections.abc import Callable
from typing import Any

from unmask.errors import UnmaskError
from unmask.families import llada
from unmask.families.config import Config
from unmask.loading.gguf.file import GgufFile
from unmask.loading.gguf.hyperparameters import Hyperparameters
from unmask.loading.gguf.names import ROPE_FACTORS

Json = dict[str, Any]

_SIZES = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_ROPE_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "truncate": "yarn_truncate",
}


def _common(own: Hyperparameters, *, causal: bool = True) -> Json:
    own.expect("attention.causal", causal)
    return {usual: own.size(name) for usual, name in _SIZES.items()} | {
        "num_hidden_layers": own.layers,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not own.has_tensor("output.weight"),
    }


def _usual(own: Hyperparameters, *, causal: bool = True, partly_rotary: bool = False) -> Json:
    common = _common(own, causal=causal)
    heads = common["num_attention_heads"]
    head_dim = _head_dim(own, "", common["hidden_size"] // heads, partly_rotary=partly_rotary)
    turned = own.size("rope.dimension_count", head_dim)
    return common | {
        "intermediate_size": own.get("feed_forward_length"),
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rope_parameters": _rope(own) | {"partial_rotary_factor": turned / head_dim},
        "attention_bias": own.has_tensor("blk.0.attn_output.bias"),
        "mlp_bias": own.has_tensor("blk.0.ffn_down.bias"),
    }


def _head_dim(own: Hyperparameters, suffix: str, default: int | None = None, *, partly_rotary: bool = False) -> int:
    head_dim = own.size(f"attention.key_length{suffix}", default)
    own.expect(f"attention.value_length{suffix}", head_dim)
    if not partly_rotary:
        own.expect(f"rope.dimension_count{suffix}", head_dim)
    return head_dim


def _experts(own: Hyperparameters, chosen_key: str = "num_experts_per_tok") -> Json:
    return {
        "num_experts": own.size("expert_count"),
        chosen_key: own.size("expert_used_count"),
        "moe_intermediate_size": own.size("expert_feed_forward_length"),
    }


def _rope(own: Hyperparameters) -> Json:
    own.expect("rope.scaling.type", "linear", "none", "yarn")
    rope = {usual: own.get(f"rope.scaling.{name}") for usual, name in _ROPE_SCALING.items()}
    rope["factor"] = rope["factor"] or own.get("rope.scale_linear")  # its name until 2024
    kind = own.get("rope.scaling.type", "linear")
    rope["rope_type"] = kind if rope["factor"] and kind != "none" else "default"
    rope["rope_theta"] = own.number("rope.freq_base", 10000)
    rope["frequency_factors"] = own.rope_factors()
    return {key: value for key, value in rope.items() if value is not None}


def _llama(own: Hyperparameters) -> Json:
    return _usual(own) | {"architectures": ["LlamaForCausalLM"]}


def _mistral3(own: Hyperparameters) -> Json:
    usual = _usual(own)
    usual["rope_parameters"] |= {
        "mscale": 1.0,
        "mscale_all_dim": own.get("rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": own.get("attention.temperature_scale"),
    }
    return usual | {"architectures": ["Ministral3ForCausalLM"], "model_type": "ministral3"}


def _smollm3(own: Hyperparameters) -> Json:
    rotary = own.metadata.checked(own.key("attention.rope_pattern"), [], list[bool], "a flag for each layer")
    return _usual(own) | {"architectures": ["SmolLM3ForCausalLM"], "no_rope_layers": list(map(int, rotary)) or None}


def _qwen2(own: Hyperparameters) -> Json:
    return _usual(own) | {"architectures": ["Qwen2ForCausalLM"]}


def _qwen3(own: Hyperparameters) -> Json:
    return _usual(own) | {"architectures": ["Qwen3ForCausalLM"]}


def _qwen3_moe(own: Hyperparameters) -> Json:
    own.get("expert_shared_feed_forward_length")  # Qwen3-Coder states one, and has no such expert
    return _usual(own) | _experts(own) | {"architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}


def _qwen3_5(own: Hyperparameters) -> Json:
    own.get("rope.dimension_sections")  # for text, all sections have the same position
    interval = own.size("full_attention_interval", 4)
    recurrent = [(layer + 1) % interval > 0 for layer in range(own.layers)]
    if own.get("attention.recurrent_layers"):
        recurrent = own.per_layer("attention.recurrent_layers", bool)
    value_heads = own.size("ssm.time_step_rank")
    return _usual(own, partly_rotary=True) | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "linear_conv_kernel_dim": own.size("ssm.conv_kernel"),
        "linear_num_key_heads": own.size("ssm.group_count"),
        "linear_key_head_dim": own.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": own.size("ssm.inner_size") // value_heads,
    }


def _qwen3_5_moe(own: Hyperparameters) -> Json:
    return _qwen3_5(own) | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "shared_expert_intermediate_size": own.size("expert_shared_feed_forward_length"),
        **_experts(own),
    }


def _gemma4(own: Hyperparameters) -> Json:
    sliding = own.per_layer("attention.sliding_window_pattern", bool)
    kv_heads = dict(zip(sliding, own.per_layer("attention.head_count_kv", int), strict=True))
    widths = own.per_layer("feed_forward_length", int)
    first_full = sliding.index(False) if False in sliding else 0
    has_experts = bool(own.get("expert_count"))
    return _common(own) | {
        "architectures": ["Gemma4ForCausalLM"],
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in sliding],
        "sliding_window": own.size("attention.sliding_window"),
        "head_dim": _head_dim(own, "_swa"),
        "global_head_dim": _head_dim(own, ""),
        "num_key_value_heads": kv_heads.get(True, kv_heads.get(False)),
        "num_global_key_value_heads": kv_heads.get(False),
        "attention_k_eq_v": not any(own.has_tensor(f"blk.{first_full}.attn_{v}.weight") for v in ("v", "qkv")),
        "num_kv_shared_layers": own.size("attention.shared_kv_layers", 0, least=0),
        "rope_parameters": {
            "full_attention": _proportional_rope(own),
            "sliding_attention": {"rope_type": "default", "rope_theta": own.number("rope.freq_base_swa", 10000)},
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": own.size("embedding_length_per_layer_input", 0, least=0),
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
        "enable_moe_block": has_experts,
        **(_experts(own, "top_k_experts") if has_experts else {}),
    }


def _proportional_rope(own: Hyperparameters) -> Json:
    """The converter stops the frequencies that do not turn by dividing them by a huge factor."""
    factors = own.rope_factors() or [1.0]
    turning = factors.count(1.0)
    if not all(factor > 1e20 for factor in factors[turning:]):
        raise UnmaskError(f"{own.file.path} has other {ROPE_FACTORS} than Gemma 4; choose another conversion of it.")
    share = turning / len(factors)
    return {"rope_type": "proportional", "rope_theta": own.number("rope.freq_base"), "partial_rotary_factor": share}


def _dream(own: Hyperparameters) -> Json:
    own.metadata.expect("diffusion.shift_logits", True)
    return _usual(own, causal=False) | {"architectures": ["DreamModel"]}


def _llada(own: Hyperparameters) -> Json:
    own.metadata.expect("diffusion.shift_logits", False)
    usual = {llada.KEYS.get(key, key): value for key, value in _usual(own, causal=False).items()}
    return usual | llada.REQUIRED | {"architectures": ["LLaDAModelLM"], "activation_type": "silu"}


_ARCHITECTURES: dict[str, Callable[[Hyperparameters], Json]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma4": _gemma4,
    "dream": _dream,
    "llada": _llada,
}


def read_config(file: GgufFile, metadata: Config) -> Json:
    """All of config.json but what the vocabulary tells."""
    name = str(metadata.get("general.architecture", "unnamed"))
    if (kind := metadata.get("general.type", "mmproj" if name == "clip" else "model")) != "model":
        raise UnmaskError(f"{file.path} holds no model, but a GGUF {kind!s:.40}; name the model's own file.")
    if name not in _ARCHITECTURES:
        raise UnmaskError(
            f"{file.path} holds an unsupported architecture, {name:.80}; "
            f"choose a GGUF file that is one of {', '.join(_ARCHITECTURES)}."
        )
    own = Hyperparameters(file, metadata, name)
    config = _ARCHITECTURES[name](own)
    own.refuse_unread()
    return config
