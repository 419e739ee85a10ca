"""The text model of a checkpoint that may also see and hear, under whichever names it was saved."""

import re
from collections.abc import Collection
from dataclasses import replace

from unmask.families.config import Config
from unmask.families.layout import Layout, Names, usual_layout

# Where the text model lies, and its head.
_PLACES = {"model": "lm_head", "model.language_model": "lm_head", "language_model.model": "language_model.lm_head"}
_OTHER_PARTS = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|embed_vision|audio_tower|embed_audio|multi_modal_projector|mtp)\."
)


def text_config(config: Config) -> Config:
    """Whether the head is tied is for the whole checkpoint to say."""
    if config.get("text_config") is None:
        return config
    text = config.section("text_config")
    tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings"))
    return text.overridden(tie_word_embeddings=tied)


def end_tokens(text: Config) -> list[int]:
    listed = text.get("eos_token_id", [])
    return listed if isinstance(listed, list) else [listed]


def fitting(layout: Layout, config: Config, names: Names, spare: Collection[str] = ()) -> Layout:
    """Lets a layout with the text-only names follow a checkpoint's own. `spare` may lie in the text model unused."""

    def fitted_to(held: Collection[str]) -> Layout:
        place = next((place for place in _PLACES if f"{place}.embed_tokens.weight" in held), "model")
        stacked = any(name.startswith(f"{place}.layers.") and name.endswith(".gate_up_proj") for name in held)
        own = replace(names.under(place), head=_PLACES[place], stacked=stacked)
        found = usual_layout(config, layout.architecture, own)
        unused = {*found.unused, *filter(_OTHER_PARTS.match, held), *(f"{place}.{name}" for name in spare)}
        return replace(layout, locations=found.locations, unused=frozenset(unused))

    return replace(layout, fitted_to=fitted_to)
