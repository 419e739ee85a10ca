"""SmolLM3: Llama's layers, some of them without a rotary embedding."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from unmask.families import llama
from unmask.families.architecture import Architecture, LongContext
from unmask.families.config import Config
from unmask.families.layout import Layout, usual_layout
from unmask.families.rope import read_rope, rope_section
from unmask.families.source import ModelFiles

_YARN_FACTOR = 2.0  # from its card
_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MIN_DRAFTED_WEIGHTS = 2e9  # a smaller model would wait as long for its drafts as for itself


def layout(source: ModelFiles) -> Layout:
    config = source.config.with_defaults(rope_theta=2e6, tie_word_embeddings=True, max_position_embeddings=32768)
    usual = llama.architecture(config)
    rotary = _rotary_layers(config, usual.layers)
    specs = tuple(replace(spec, rotary=bool(own)) for spec, own in zip(usual.specs, rotary, strict=True))
    architecture = replace(usual, specs=specs, long_context=_long_context(config, usual))
    return replace(
        usual_layout(config, architecture),
        template_defaults={"enable_thinking": False},  # else hundreds of tokens come before every answer
        draft_model=_DRAFT_MODEL if architecture.weight_count > _MIN_DRAFTED_WEIGHTS else None,
    )


def _rotary_layers(config: Config, layers: int) -> list[int]:
    """Despite the key's name, a 1 marks a layer that has a rotary embedding."""
    interval = config.size("no_rope_layer_interval", 4)
    usual = [int((layer + 1) % interval > 0) for layer in range(layers)]
    kind = Annotated[list[Literal[0, 1]], Field(min_length=layers)]
    return config.checked("no_rope_layers", usual, kind, "a 0 or a 1 for each layer")[:layers]


def _long_context(config: Config, usual: Architecture) -> LongContext | None:
    rope = rope_section(config)
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        return None
    yarn = {"rope_type": "yarn", "factor": _YARN_FACTOR, "original_max_position_embeddings": usual.context}
    stretched = replace(config, values=config.values | {"rope_scaling": rope.values | yarn})
    return LongContext(*read_rope(stretched, usual.head_dim))
