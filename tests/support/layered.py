"""Tiny random checkpoints of the families whose layers are not Llama's. Their windows are shorter than any prompt."""

import torch
import transformers

from tests.support import tiny

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"head_dim": 16, "global_head_dim": 40, "sliding_window": 40, "final_logit_softcapping": 4.0}
_GEMMA_LARGE = _GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "layer_types": [_SLIDING, _FULL]}
_GEMMA_EYES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "position_embedding_size": 16}
_GEMMA_EYES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_QWEN = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12}
_QWEN |= {"linear_value_head_dim": 40, "num_hidden_layers": 3}
_QWEN |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_QWEN_EYES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
_QWEN_EYES |= {"num_position_embeddings": 4, "patch_size": 2}
_EXPERTS = {"num_experts": 6, "moe_intermediate_size": 20}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}

# The classes' stem, the text's config, and the vision tower's if there is one.
FAMILIES = {
    "mistral": ("Mistral", {"sliding_window": 40}, None),
    "ministral": ("Ministral", {"sliding_window": 40, "head_dim": 16, "layer_types": [_FULL, _SLIDING]}, None),
    "ministral 3, with eyes": (
        "Mistral3",
        {"model_type": "ministral3", "head_dim": 16, "rope_parameters": _YARN, "pad_token_id": 0},
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "qwen 3, experts": (
        "Qwen3Moe",
        _EXPERTS | {"num_experts_per_tok": 2, "num_hidden_layers": 3, "mlp_only_layers": [1]},
        None,
    ),
    "gemma 4, small": (
        "Gemma4",
        _GEMMA
        | {"num_hidden_layers": 5, "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": tiny.VOCABULARY},
        None,
    ),
    "gemma 4, unified": ("Gemma4Unified", _GEMMA_LARGE, None),
    "gemma 4, experts": (
        "Gemma4",
        _GEMMA_LARGE | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
        _GEMMA_EYES,
    ),
    "qwen 3.5": ("Qwen3_5", _QWEN | {"tie_word_embeddings": True}, None),
    "qwen 3.5, experts": (
        "Qwen3_5Moe",
        _QWEN
        | _EXPERTS
        | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 28}
        | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]},
        _QWEN_EYES,
    ),
}


def write_family(folder, family, **changes):
    """Returns the reference model."""
    stem, text, eyes = FAMILIES[family]
    text = tiny.SIZES | text | changes
    kind = getattr(transformers, f"{stem}ForConditionalGeneration" if eyes else f"{stem}ForCausalLM")
    torch.manual_seed(0)
    model = kind(kind.config_class(**{"text_config": text, "vision_config": eyes} if eyes else text))
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if "Gemma" in stem and name.endswith("q_norm.weight"):  # its scores are not scaled down
                weight.normal_(0.3, 0.06)
            elif weight.ndim == 1:  # norms, biases, scales and decays
                weight.copy_(weight * 0.7 + 0.2 * torch.randn_like(weight) - 3 * name.endswith("A_log"))
            elif weight.is_floating_point():
                weight.normal_(0, 0.4 if "conv1d" in name else 0.15)
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return model.eval()


def reference_logprobs(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
