"""Model families. Each is one short file that turns a config into a Layout."""

from collections.abc import Callable

from unmask.checkpoint.config import Config
from unmask.checkpoint.families import llama, qwen2, qwen3
from unmask.checkpoint.families.layout import Layout
from unmask.errors import UnmaskError

# Keyed by `architectures`: other networks, such as classifiers and drafters, borrow a family's `model_type`.
FAMILIES: dict[str, Callable[[Config], Layout]] = {
    "LlamaForCausalLM": llama.layout,
    "Qwen2ForCausalLM": qwen2.layout,
    "Qwen3ForCausalLM": qwen3.layout,
}


def read_layout(config: Config) -> Layout:
    if config.get("quantization_config"):
        raise UnmaskError(f"{config.origin} describes pre-quantised weights; use the model's original checkpoint.")
    match config.get("architectures"):
        case [str(name), *_]:
            pass
        case _:
            name = f"{str(config.get('model_type', 'unnamed')).capitalize()}ForCausalLM"
    if name not in FAMILIES:
        raise UnmaskError(
            f"{config.origin} describes an unsupported architecture, {name:.80} "
            f"(model type {config.get('model_type')!s:.80}); choose a model that is one of {', '.join(FAMILIES)}."
        )
    return FAMILIES[name](config)
