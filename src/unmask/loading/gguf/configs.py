"""A GGUF file's metadata, as the config.json of its family. The family then checks it like any other."""

from collections.abc import Callable
from typing import Any

from unmask.errors import UnmaskError
from unmask.families import llada
from unmask.families.config import Config
from unmask.loading.gguf.file import GgufFile

Json = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"
_SIZES = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "intermediate_size": "feed_forward_length",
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
_HARMLESS = ("vocab_size", "rope.scaling.finetuned")


class _Hyperparameters:
    """The keys under an architecture's name. It notes which are read, so that none is ignored in silence."""

    def __init__(self, file: GgufFile, metadata: Config, architecture: str) -> None:
        self.file = file
        self.metadata = metadata
        self._prefix = f"{architecture}."
        self._unread = {key for key in metadata.values if key.startswith((self._prefix, "prism."))}
        self._unread -= {self._prefix + name for name in _HARMLESS}

    def key(self, name: str) -> str:
        self._unread.discard(self._prefix + name)
        return self._prefix + name

    def get(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(self.key(name), default)

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        return self.metadata.size(self.key(name), default, least)

    def expect(self, name: str, *implemented: object) -> None:
        self.metadata.expect(self.key(name), *implemented)

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            self.metadata.expect(key, 0)


def _usual(own: _Hyperparameters, *, causal: bool = True) -> Json:
    sizes = {usual: own.size(name) for usual, name in _SIZES.items()}
    heads = sizes["num_attention_heads"]
    head_dim = own.size("attention.key_length", sizes["hidden_size"] // heads)
    own.expect("attention.value_length", head_dim)
    own.expect("rope.dimension_count", head_dim)
    own.expect("attention.causal", causal)
    return sizes | {
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": own.metadata.number(own.key("attention.layer_norm_rms_epsilon")),
        "rope_parameters": _rope(own),
        "attention_bias": own.has_tensor("blk.0.attn_output.bias"),
        "mlp_bias": own.has_tensor("blk.0.ffn_down.bias"),
        "tie_word_embeddings": not own.has_tensor("output.weight"),
    }


def _rope(own: _Hyperparameters) -> Json:
    own.expect("rope.scaling.type", "linear", "none", "yarn")
    rope = {usual: own.get(f"rope.scaling.{name}") for usual, name in _ROPE_SCALING.items()}
    rope["factor"] = rope["factor"] or own.get("rope.scale_linear")  # its name until 2024
    kind = own.get("rope.scaling.type", "linear")
    rope["rope_type"] = kind if rope["factor"] and kind != "none" else "default"
    rope["rope_theta"] = own.metadata.number(own.key("rope.freq_base"), 10000)
    if own.has_tensor(ROPE_FACTORS):
        rope["frequency_factors"] = own.file.tensors[ROPE_FACTORS].read(0, 1).ravel().tolist()
    return {key: value for key, value in rope.items() if value is not None}


def _llama(own: _Hyperparameters) -> Json:
    return _usual(own) | {"architectures": ["LlamaForCausalLM"]}


def _smollm3(own: _Hyperparameters) -> Json:
    rotary = own.metadata.checked(own.key("attention.rope_pattern"), [], list[bool], "a flag for each layer")
    return _usual(own) | {"architectures": ["SmolLM3ForCausalLM"], "no_rope_layers": list(map(int, rotary)) or None}


def _qwen2(own: _Hyperparameters) -> Json:
    return _usual(own) | {"architectures": ["Qwen2ForCausalLM"]}


def _qwen3(own: _Hyperparameters) -> Json:
    return _usual(own) | {"architectures": ["Qwen3ForCausalLM"]}


def _dream(own: _Hyperparameters) -> Json:
    own.metadata.expect("diffusion.shift_logits", True)
    return _usual(own, causal=False) | {"architectures": ["DreamModel"]}


def _llada(own: _Hyperparameters) -> Json:
    own.metadata.expect("diffusion.shift_logits", False)
    usual = {llada.KEYS.get(key, key): value for key, value in _usual(own, causal=False).items()}
    return usual | llada.REQUIRED | {"architectures": ["LLaDAModelLM"], "activation_type": "silu"}


_ARCHITECTURES: dict[str, Callable[[_Hyperparameters], Json]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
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
    own = _Hyperparameters(file, metadata, name)
    config = _ARCHITECTURES[name](own)
    own.refuse_unread()
    return config
