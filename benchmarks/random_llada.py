"""LLaDA-8B's shape with random weights, as a checkpoint and as llama.cpp's file. It shows costs, and nothing else."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from numpy.typing import NDArray

from unmask.storage import as_floats, write_tensors

LAYERS, HIDDEN, HEADS, MLP, VOCABULARY, CONTEXT = 32, 4096, 32, 12288, 126464, 4096
_EPS, _THETA = 1e-5, 500000.0
_END, _MASK = 0, 1
_CONTROLS = ["<|endoftext|>", "<|mdm_mask|>"]
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_MODULES = {  # their names in the checkpoint and in llama.cpp
    ("attn_norm", "attn_norm"): (HIDDEN,),
    ("q_proj", "attn_q"): (HIDDEN, HIDDEN),
    ("k_proj", "attn_k"): (HIDDEN, HIDDEN),
    ("v_proj", "attn_v"): (HIDDEN, HIDDEN),
    ("attn_out", "attn_output"): (HIDDEN, HIDDEN),
    ("ff_norm", "ffn_norm"): (HIDDEN,),
    ("ff_proj", "ffn_gate"): (MLP, HIDDEN),
    ("up_proj", "ffn_up"): (MLP, HIDDEN),
    ("ff_out", "ffn_down"): (HIDDEN, MLP),
}


def write_checkpoint(folder: Path, layers: int) -> Path:
    pool, one = weight_pool(), np.array([0x3F80], np.uint16)
    tensors = (
        (f"model.transformer.{name}.weight", np.resize(np.roll(pool, index, 0) if len(shape) > 1 else one, shape))
        for index, (name, _, shape) in enumerate(_tensors(layers))
    )
    write_tensors(folder / "model.safetensors", tensors, {})
    config = {
        **{"model_type": "llada", "architectures": ["LLaDAModelLM"], "block_type": "llama", "rope": True},
        **{"activation_type": "silu", "layer_norm_type": "rms", "weight_tying": False, "include_bias": False},
        **{"d_model": HIDDEN, "n_layers": layers, "n_heads": HEADS, "n_kv_heads": HEADS, "mlp_hidden_size": MLP},
        **{"vocab_size": VOCABULARY, "max_sequence_length": CONTEXT, "rms_norm_eps": _EPS, "rope_theta": _THETA},
        **{"eos_token_id": _END, "mask_token_id": _MASK},
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder: Path, vocabulary: int = VOCABULARY) -> None:
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({text: id_ for id_, text in enumerate(_tokens(vocabulary))}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_gguf(path: Path, layers: int) -> Path:
    """Every matrix is Q4_0, the head too: that is llama.cpp's fastest."""
    writer, kind = gguf.GGUFWriter(path, "llada"), gguf.GGMLQuantizationType.Q4_0
    writer.add_block_count(layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(MLP)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_rope_freq_base(_THETA)
    writer.add_layer_norm_rms_eps(_EPS)
    writer.add_causal_attention(False)
    writer.add_diffusion_shift_logits(False)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(_tokens())
    writer.add_token_merges(["x 0"])  # it insists on one
    writer.add_add_bos_token(False)
    writer.add_eos_token_id(_END)
    writer.add_mask_token_id(_MASK)
    writer.add_chat_template(_TEMPLATE)

    pool = gguf.quantize(as_floats(weight_pool()), kind)
    for index, (_, name, shape) in enumerate(_tensors(layers)):
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            blocks = np.resize(np.roll(pool, index, 0), gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(layers: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    yield "wte", "token_embd", (VOCABULARY, HIDDEN)
    for layer in range(layers):
        for (ours, theirs), shape in _MODULES.items():
            yield f"blocks.{layer}.{ours}", f"blk.{layer}.{theirs}", shape
    yield "ln_f", "output_norm", (HIDDEN,)
    yield "ff_out", "output", (VOCABULARY, HIDDEN)


def weight_pool() -> NDArray[np.uint16]:
    """Weights in bfloat16, which every matrix repeats: drawing eight billion would take minutes."""
    weights = np.random.default_rng(0).standard_normal((200_003, 32), np.float32) / math.sqrt(HIDDEN)
    return (weights.view(np.uint32) >> 16).astype(np.uint16)


def _tokens(vocabulary: int = VOCABULARY) -> list[str]:
    """Text is read a byte to a token."""
    known = _CONTROLS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    return known + [f"x{number}" for number in range(vocabulary - len(known))]
