"""Mistral and Ministral: Llama's layers, of which all or some may see only a window."""

from dataclasses import replace

from unmask.families.config import Config
from unmask.families.layout import Layout, Names, layer_types, usual_architecture, usual_layout
from unmask.families.rope import query_scaling
from unmask.families.source import ModelFiles
from unmask.families.text_model import end_tokens, fitting, text_config

CLASSES = ("MistralForCausalLM", "MinistralForCausalLM", "Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")


def layout(source: ModelFiles) -> Layout:
    config = text_config(source.config).with_defaults(num_key_value_heads=8, max_position_embeddings=131072)
    config.expect("model_type", "mistral", "ministral", "ministral3")
    usual = usual_architecture(config.overridden(layer_types=None))
    window = _window(config, usual.context)
    kinds = layer_types(config, ["sliding_attention"] * usual.layers, "sliding_attention", "full_attention")
    specs = tuple(replace(usual.specs[0], window=window if kind == "sliding_attention" else None) for kind in kinds)
    architecture = replace(usual, specs=specs, query_scaling=query_scaling(config))
    return fitting(replace(usual_layout(config, architecture), end_tokens=end_tokens(config)), config, Names())


def _window(config: Config, context: int) -> int | None:
    """Null means none, but a missing key means the first Mistral's."""
    usual = None if config.get("model_type") == "ministral3" else 4096
    if config.values.get("sliding_window", usual) is None:
        return None
    window = config.size("sliding_window", usual)
    return window if window < context else None
