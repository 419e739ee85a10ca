"""Gemma 4's multi-token head, published apart: a few narrow layers that attend to the model's own keys and values."""

from dataclasses import replace

from unmask.families import gemma4
from unmask.families.architecture import Architecture, LayerSpec
from unmask.families.config import Config
from unmask.families.layout import Layout, Location, usual_layout
from unmask.families.text_model import text_config

CLASSES = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")

# The small ones can skip most of their head by clustering tokens. Here all of it is run.
_CLUSTERS = ("masked_embedding.centroids.weight", "masked_embedding.token_ordering")


def layout(config: Config, model: Architecture) -> Layout:
    text = text_config(config).with_defaults(tie_word_embeddings=True)
    text.expect("hidden_size_per_layer_input", 0)
    text.expect("enable_moe_block", False)
    text.expect("use_double_wide_mlp", False)
    own = gemma4.architecture(text.overridden(num_kv_shared_layers=0))
    for owner, key, wanted in ((config, "backbone_hidden_size", model.hidden), (text, "vocab_size", model.vocabulary)):
        if owner.size(key) != wanted:
            raise owner.wrong(key, f"{wanted}, or else it was made for another model")

    body = replace(own, specs=tuple(_borrowing(spec, own, model, text) for spec in own.specs), logit_cap=None)
    usual = usual_layout(text, body, gemma4.NAMES)
    locations = {name: place for name, place in usual.locations.items() if name != "embed.weight"}
    locations["fuse.weight"] = Location("pre_projection.weight", (body.hidden, 2 * model.hidden))
    locations["widen.weight"] = Location("post_projection.weight", (model.hidden, body.hidden))
    return Layout(body, locations, usual.unused | {usual.locations["embed.weight"].stored, *_CLUSTERS})


def _borrowing(spec: LayerSpec, own: Architecture, model: Architecture, config: Config) -> LayerSpec:
    """It reads the model's last layer of its kind. A window counts a row's own position, where it has no key."""

    def kind(owner: Architecture, spec: LayerSpec) -> tuple[int | None, int, int]:
        return spec.window, owner.heads_of(spec).kv_heads, owner.heads_of(spec).head_dim

    alike = [at for at, lender in enumerate(model.specs) if lender.stores_kv and kind(model, lender) == kind(own, spec)]
    if not alike:
        raise config.wrong("layer_types", "kinds whose window and heads the model has, or else it was made for another")
    return replace(spec, kv_from=alike[-1], window=spec.window and max(spec.window - 1, 1))
