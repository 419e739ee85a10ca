"""Published shapes with random weights, cut to a few layers. They show costs, and nothing else."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import random_llada
from unmask.families import read_layout
from unmask.families.config import Config
from unmask.families.layout import Layout
from unmask.families.small_files import SmallFiles
from unmask.families.source import ModelFiles
from unmask.families.tokenizer_files import TokenizerFiles
from unmask.loading.tensors import stored_shapes
from unmask.storage import write_tensors

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"architectures": ["Gemma4ForCausalLM"], "vocab_size": 262144, "final_logit_softcapping": 30.0}
_GEMMA_SMALL = _GEMMA | {"num_attention_heads": 8, "sliding_window": 512, "hidden_size_per_layer_input": 256}
_GEMMA_26B = _GEMMA | {
    "num_hidden_layers": 30,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_QWEN = {"architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 248320, "tie_word_embeddings": True}

# Each whole config, and what a cut one has instead.
SHAPES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "gemma-4-e2b": (
        _GEMMA_SMALL
        | {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1, "use_double_wide_mlp": True}
        | {"num_hidden_layers": 35, "num_kv_shared_layers": 20, "layer_types": [*[_SLIDING] * 4, _FULL] * 7},
        {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "layer_types": [*[_SLIDING] * 4, _FULL] * 2},
    ),
    "gemma-4-e4b": (
        _GEMMA_SMALL
        | {"hidden_size": 2560, "intermediate_size": 10240, "num_key_value_heads": 2}
        | {"num_hidden_layers": 42, "num_kv_shared_layers": 18},
        {"num_hidden_layers": 12, "num_kv_shared_layers": 5},
    ),
    "gemma-4-26b-a4b": (_GEMMA_26B, {"num_hidden_layers": 3}),
    "diffusiongemma": (_GEMMA_26B | {"architectures": ["DiffusionGemmaForBlockDiffusion"]}, {"num_hidden_layers": 2}),
    "qwen3.5-2b": (
        _QWEN
        | {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 6144}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
        {"num_hidden_layers": 12},
    ),
    "qwen3.5-4b": (
        _QWEN
        | {"num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 9216}
        | {"num_attention_heads": 16, "num_key_value_heads": 4},
        {"num_hidden_layers": 8},
    ),
    "qwen3.5-35b-a3b": (
        _QWEN
        | {"architectures": ["Qwen3_5MoeForCausalLM"], "tie_word_embeddings": False}
        | {"num_hidden_layers": 40, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
        | {"num_experts": 256, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        {"num_hidden_layers": 4},
    ),
}


def layout_of(config: dict[str, Any], folder: Path) -> Layout:
    """Writes the config into `folder`, and reads it as a checkpoint's."""
    whole = {"architectures": config["architectures"], "text_config": config}
    (folder / "config.json").write_text(json.dumps(whole))
    files = SmallFiles(folder)
    return read_layout(ModelFiles("random", files, Config(whole, "The shape"), TokenizerFiles(files), None))


def write_cut(name: str, folder: Path, *, whole_vocabulary: bool = False) -> Path:
    """The vocabulary is cut as the layers are, so that the head keeps its share of a pass."""
    whole, changes = SHAPES[name]
    share = 1 if whole_vocabulary else changes["num_hidden_layers"] / whole["num_hidden_layers"]
    vocabulary = int(whole["vocab_size"] * share)
    layout = layout_of(whole | changes | {"vocab_size": vocabulary}, folder)
    pool = random_llada.weight_pool()
    one = np.array([0x3F80], np.uint16)
    tensors = (
        (stored, np.resize(np.roll(pool, index, 0) if len(shape) > 1 else one, shape))
        for index, (stored, shape) in enumerate(stored_shapes(layout).items())
    )
    write_tensors(folder / "model.safetensors", tensors, {}, header_bytes=1 << 20)
    random_llada.write_tokenizer(folder, vocabulary)
    return folder
