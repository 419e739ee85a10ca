"""DiffusionGemma: Gemma 4's mixture of experts, which refines a canvas of random tokens.

The native backend runs its text. The torch backend has transformers run it, and so also sees images.
"""

from collections.abc import Collection
from dataclasses import replace

from unmask.families import gemma4
from unmask.families.architecture import Diffusion
from unmask.families.layout import LONGEST_BLOCK, Layout, Names, usual_layout
from unmask.families.source import ModelFiles
from unmask.families.text_model import end_tokens

CLASS = "DiffusionGemmaForBlockDiffusion"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

_ASSUMED = {
    "sliding_window": 512,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": 30.0,
    "eos_token_id": 1,
}
_ALWAYS = {"attention_k_eq_v": True, "enable_moe_block": True, "tie_word_embeddings": True}
_CONDITIONING = {"mlp_norm": "pre_norm", "gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


class _Names(Names):
    """The encoder, which reads finished text, shares all of the decoder's weights but for one number a layer."""

    def of(self, layer: int, tensor: str) -> str:
        if tensor == "output.scale":
            return f"model.encoder.language_model.layers.{layer}.layer_scalar"
        return super().of(layer, tensor.removeprefix("canvas_"))


def layout(source: ModelFiles) -> Layout:
    source.config.expect("tie_word_embeddings", True)
    text = source.config.section("text_config").with_defaults(**_ASSUMED).overridden(**_ALWAYS)
    text.expect("hidden_size_per_layer_input", 0)
    text.expect("num_kv_shared_layers", 0)
    block = source.config.size("canvas_length", 256, most=LONGEST_BLOCK)
    architecture = replace(
        gemma4.architecture(text),
        self_conditioning=text.size("intermediate_size"),
        diffusion=Diffusion("diffusion-gemma", "causal", None, block, defaults=_sampler(source)),
        transformers_class=source.config.architecture,
        also_native=True,
        takes_images=True,
    )
    inputs = {f"conditioning.{ours}": f"self_conditioning.{theirs}" for ours, theirs in _CONDITIONING.items()}
    names = replace(_Names(**vars(gemma4.NAMES)), inputs=inputs).under("model.decoder")
    usual = usual_layout(text, architecture, names)
    usual = replace(usual, end_tokens=[*end_tokens(text), *source.tokens.find("<turn|>")])

    def fitted_to(held: Collection[str]) -> Layout:
        """The rest of the encoder is for images, or is a copy."""
        return replace(usual, unused=usual.unused | {name for name in held if name.startswith("model.encoder.")})

    return replace(usual, fitted_to=fitted_to)


def _sampler(source: ModelFiles) -> dict[str, float]:
    """What the checkpoint's generation config says of its sampler."""
    config = source.file("generation_config.json")
    sampler = config.section("sampler_config")
    sampler.expect("_cls_name", "EntropyBoundSamplerConfig")
    config = config.with_defaults(entropy_bound=sampler.get("entropy_bound"))
    numbers = ("t_min", "t_max", "entropy_bound", "confidence_threshold")
    counts = {"max_denoising_steps": 1, "stability_threshold": 0}  # and the least that each may be
    return {
        **{key: config.number(key) for key in numbers if config.get(key) is not None},
        **{key: config.size(key, least=least) for key, least in counts.items() if config.get(key) is not None},
    }
