"""DiffusionGemma: a mixture of experts that sees images and refines a canvas of random tokens, on transformers."""

from unmask.families.architecture import Architecture, Diffusion, Experts, LayerSpec, Rope
from unmask.families.layout import LONGEST_BLOCK, MAX_LAYERS, Layout
from unmask.families.source import ModelFiles

CLASS = "DiffusionGemmaForBlockDiffusion"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def layout(source: ModelFiles) -> Layout:
    text = source.config.section("text_config")
    text.expect("use_bidirectional_attention", None, "vision")  # else finished text could not be cached
    block = source.config.size("canvas_length", 256, most=LONGEST_BLOCK)
    mlp = text.size("intermediate_size")
    experts = Experts(
        count=text.size("num_experts"),
        chosen=text.size("top_k_experts", most=text.size("num_experts")),
        mlp=text.size("moe_intermediate_size"),
        groups=1,
        chosen_groups=1,
        scale=1,
    )
    architecture = Architecture(
        vocabulary=text.size("vocab_size"),
        hidden=text.size("hidden_size"),
        specs=(LayerSpec(mlp, experts),) * text.size("num_hidden_layers", most=MAX_LAYERS),
        heads=text.size("num_attention_heads"),
        kv_heads=text.size("num_key_value_heads"),
        head_dim=text.size("head_dim", 256),
        eps=text.number("rms_norm_eps", 1e-6),
        rope=Rope(()),
        context=text.size("max_position_embeddings", 131072),
        diffusion=Diffusion("diffusion-gemma", "causal", None, block, defaults=_sampler(source)),
        transformers_class=source.config.architecture,
        takes_images=True,
    )
    return Layout(architecture, end_tokens=[text.get("eos_token_id", 1), *source.tokens.find("<turn|>")])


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
