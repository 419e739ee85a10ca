"""Model families. Each is one short file that turns a checkpoint's small files into a Layout."""

from collections.abc import Callable

from unmask.errors import UnmaskError
from unmask.families import (
    a2d,
    diffusion_gemma,
    dit,
    dream,
    fast_dllm,
    gemma4,
    gemma4_assistant,
    llada,
    llada2,
    llama,
    masked_lm,
    mistral,
    nemotron,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    sdar,
    smollm3,
    tokenizer_files,
)
from unmask.families.config import Config
from unmask.families.layout import Layout
from unmask.families.source import ModelFiles

Family = Callable[[ModelFiles], Layout]

# Keyed by `architectures`: other networks, such as classifiers and drafters, borrow a family's `model_type`.
FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": llama.layout,
    "SmolLM3ForCausalLM": smollm3.layout,
    "Qwen2ForCausalLM": qwen2.layout,
    "Qwen3ForCausalLM": qwen3.layout,
    "Qwen3MoeForCausalLM": qwen3_moe.layout,
    **dict.fromkeys(qwen3_5.CLASSES, qwen3_5.layout),
    **dict.fromkeys(gemma4.CLASSES, gemma4.layout),
    **dict.fromkeys(mistral.CLASSES, mistral.layout),
    "LLaDAModelLM": llada.layout,
    "LLaDA2MoeModelLM": llada2.layout,
    "DreamModel": dream.layout,
    **dict.fromkeys(a2d.PARENTS, a2d.layout),
    "SDARForCausalLM": sdar.layout,
    "Fast_dLLM_QwenForCausalLM": fast_dllm.layout,
    "NemotronLabsDiffusionModel": nemotron.layout,
    diffusion_gemma.CLASS: diffusion_gemma.layout,
    "MDLM": dit.mdlm,
    **dict.fromkeys(masked_lm.CLASSES, masked_lm.layout),
}

# All that is read of a checkpoint beside its config and its weights.
SMALL_FILES = [
    *tokenizer_files.FILES,
    "chat_template.jinja",
    "generation_config.json",
    nemotron.ADAPTER_CONFIG,
    *diffusion_gemma.PROCESSOR_FILES,
]


def family_of(config: Config) -> Family:
    if config.get("quantization_config") or config.get("quantization"):  # the second is MLX's spelling
        raise UnmaskError(f"{config.origin} describes pre-quantised weights; use the model's original checkpoint.")
    if dit.is_sedd(config):
        return dit.sedd
    name = config.architecture
    if name in ("DFlashDraftModel", "DFlash2DraftModel", "Qwen3DSparkModel"):
        raise UnmaskError(
            f"{config.origin} describes a denoiser; pass it as --denoiser, beside the model that it fits."
        )
    if name in gemma4_assistant.CLASSES:
        raise UnmaskError(f"{config.origin} describes a multi-token head; pass it as --draft-model, beside its model.")
    if name not in FAMILIES:
        raise UnmaskError(
            f"{config.origin} describes an unsupported architecture, {name:.80} "
            f"(model type {config.get('model_type')!s:.80}); choose a model that is one of {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def read_layout(source: ModelFiles) -> Layout:
    layout = family_of(source.config)(source)
    if source.variant and not layout.variant:
        raise UnmaskError(f"{source.name} has no variants; leave --variant out.")
    return layout
