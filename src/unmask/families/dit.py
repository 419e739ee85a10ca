"""MDLM and SEDD: one small diffusion transformer, told the noise level, under two ways of reading its output."""

from typing import NamedTuple

from unmask.families.architecture import Architecture, Diffusion, LayerSpec, Rope, Shapes
from unmask.families.config import Config
from unmask.families.layout import MAX_LAYERS, Layout, Location
from unmask.families.source import ModelFiles

CLASS = "DiT"
NOISE_FEATURES = 256
_THETA = 10_000.0
_WIDENING = 4


class Reading(NamedTuple):
    told_noise: bool  # else its noise level is always zero
    scores: bool  # its outputs are the logarithms of ratios, which need not sum to one
    scaled: bool  # those lack the factor that depends on the noise alone


def is_sedd(config: Config) -> bool:
    """Its config is that of its training run, which names no architecture."""
    return config.get("architectures") is None and all(config.get(key) for key in ("tokens", "graph", "noise", "model"))


def reading(config: Config) -> Reading:
    if is_sedd(config):
        return Reading(True, True, config.section("model").checked("scale_by_sigma", None, bool, "true or false"))
    return Reading(config.checked("time_conditioning", False, bool, "true or false"), False, False)


def mdlm(source: ModelFiles) -> Layout:
    config = source.config.spelt(hidden_size="hidden_dim", length="model_length")
    config.expect("causal", False)
    reading(config)
    return _layout(config, "mdlm-owt", config.size("vocab_size", least=3), "backbone.")


def sedd(source: ModelFiles) -> Layout:
    config = source.config
    config.section("graph").expect("type", "absorb")
    config.section("noise").expect("type", "loglinear")
    reading(config)
    return _layout(config.section("model"), "sedd", config.size("tokens", least=2) + 1, "")


def _layout(config: Config, preset: str, vocabulary: int, prefix: str) -> Layout:
    """The last token is the mask, and the one before it separates documents."""
    hidden = config.size("hidden_size")
    heads = config.size("n_heads")
    if hidden % (2 * heads):
        raise config.wrong("n_heads", "a divisor of half the hidden size")
    head_dim = hidden // heads
    length = config.size("length", least=2)
    spec = LayerSpec(_WIDENING * hidden * 2 // 3)  # as many weights as its two matrices have
    architecture = Architecture(
        vocabulary=vocabulary,
        hidden=hidden,
        specs=(spec,) * config.size("n_blocks", most=MAX_LAYERS),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        eps=1e-5,
        rope=Rope(tuple(_THETA ** (-pair / head_dim) for pair in range(0, head_dim, 2))),
        context=length,
        diffusion=Diffusion(preset, "full", vocabulary - 1, block=length),
        transformers_class=CLASS,
    )
    shapes = _shapes(architecture, config.size("cond_dim"))
    return Layout(
        architecture,
        {name: Location(prefix + name, shape) for name, shape in shapes.items()},
        frozenset({f"{prefix}rotary_emb.inv_freq"}),
        end_tokens=[vocabulary - 2],
        borrowed_tokenizer="openai-community/gpt2",
        pickled=True,
    )


def _shapes(architecture: Architecture, condition: int) -> Shapes:
    def biased(name: str, outputs: int, inputs: int) -> Shapes:
        return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}

    hidden = architecture.hidden
    block: Shapes = {
        "norm1.weight": (hidden,),
        "attn_qkv.weight": (3 * hidden, hidden),
        "attn_out.weight": (hidden, hidden),
        "norm2.weight": (hidden,),
        **biased("mlp.0", _WIDENING * hidden, hidden),
        **biased("mlp.2", hidden, _WIDENING * hidden),
        **biased("adaLN_modulation", 6 * hidden, condition),
    }
    return {
        "vocab_embed.embedding": (architecture.vocabulary, hidden),
        **biased("sigma_map.mlp.0", condition, NOISE_FEATURES),
        **biased("sigma_map.mlp.2", condition, condition),
        **{f"blocks.{index}.{name}": shape for index in range(architecture.layers) for name, shape in block.items()},
        "output_layer.norm_final.weight": (hidden,),
        **biased("output_layer.adaLN_modulation", 2 * hidden, condition),
        **biased("output_layer.linear", architecture.vocabulary, hidden),
    }
