"""What a family supplies, and the config keys and tensor names that most families share."""

from collections.abc import Iterable
from dataclasses import dataclass

from unmask.checkpoint.architecture import Architecture
from unmask.checkpoint.config import Config
from unmask.checkpoint.rope import read_rope

_MOST_LAYERS = 1024

_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


@dataclass(frozen=True)
class Layout:
    architecture: Architecture
    stored_as: dict[str, str]  # the checkpoint's name for each of Architecture.shapes()
    unused: frozenset[str]  # tensors that a checkpoint may hold beside those


def usual_layout(
    config: Config, *, biased: Iterable[str], qk_norm: bool = False, default_head_dim: int | None = None
) -> Layout:
    config.expect("hidden_act", "silu", "swish")
    config.expect("use_sliding_window", False)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    layers, kv_heads = config.size("num_hidden_layers"), config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", default_head_dim or hidden // heads)
    if layers > _MOST_LAYERS:
        raise config.wrong("num_hidden_layers", f"at most {_MOST_LAYERS}")
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", "a divisor of num_attention_heads")
    if head_dim % 2:
        raise config.wrong("head_dim", "even")
    config.expect("layer_types", ["full_attention"] * layers)
    rope, context = read_rope(config, head_dim)
    architecture = Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp=config.size("intermediate_size"),
        eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        context=context,
        biased=frozenset(biased),
        qk_norm=qk_norm,
    )

    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    stored_as = {
        "embed.weight": embedding,
        "norm.weight": "model.norm.weight",
        "head.weight": embedding if config.get("tie_word_embeddings", False) else head,
    }
    for layer in range(layers):
        for name in architecture.layer_shapes():
            module, kind = name.split(".")
            stored_as[f"layers.{layer}.{name}"] = f"model.layers.{layer}.{_LAYER_MODULES[module]}.{kind}"
    old_buffers = (f"model.layers.{layer}.self_attn.rotary_emb.inv_freq" for layer in range(layers))
    return Layout(architecture, stored_as, frozenset({head, *old_buffers}))
