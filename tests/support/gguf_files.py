"""Writes a tiny Llama as GGUF, for tests that vary the file. `goldens/gguf` has the converter's own."""

import json

import gguf
import safetensors.numpy

_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.key_length": "head_dim",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def write_gguf(folder, path, kind="F32", parts=1, metadata=None, tensors=None):
    """Returns the first part. None removes a key or a tensor. A matrix whose rows `kind` cannot hold stays F32."""
    config = json.loads((folder / "config.json").read_text())
    metadata = _metadata(folder, config) | (metadata or {})
    tensors = dict(_tensors(folder, config, gguf.GGMLQuantizationType[kind])) | (tensors or {})
    per_part = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), split_max_tensors=per_part)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _metadata(folder, config):
    ids = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    return {
        "general.architecture": "llama",
        **{f"llama.{key}": config[usual] for key, usual in _KEYS.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token.startswith("<|") else 1 for token in tokens],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    }


def _tensors(folder, config, kind):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            halves = tensor.reshape(-1, 2, config["head_dim"] // 2, tensor.shape[-1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        fits = tensor.ndim == 2 and tensor.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        own = kind if fits else gguf.GGMLQuantizationType.F32
        yield names.get_name(name, (".weight",)), (gguf.quantize(tensor, own), own)
