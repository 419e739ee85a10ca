"""The multi-token head in Qwen3.5's checkpoints: one more layer of gated attention, before the model's own head."""

from collections.abc import Collection
from dataclasses import replace

from unmask.families import qwen3_5
from unmask.families.architecture import Architecture
from unmask.families.config import Config
from unmask.families.layout import Layout, Location, usual_layout

_PREFIX = "mtp."


def layout(config: Config, model: Architecture, held: Collection[str]) -> Layout | None:
    """None if these tensors hold no such head."""
    spec = next((spec for spec in model.specs if not spec.recurrence), None)
    if config.architecture not in qwen3_5.CLASSES or f"{_PREFIX}fc.weight" not in held or spec is None:
        return None
    body = replace(model, specs=(spec,))
    stacked = f"{_PREFIX}layers.0.mlp.experts.gate_up_proj" in held
    usual = usual_layout(config, body, replace(qwen3_5.names(body).under("mtp"), stacked=stacked)).locations
    locations = {name: place for name, place in usual.items() if name not in ("embed.weight", "head.weight")}
    locations["token_norm.weight"] = Location(f"{_PREFIX}pre_fc_norm_embedding.weight", (model.hidden,))
    locations["state_norm.weight"] = Location(f"{_PREFIX}pre_fc_norm_hidden.weight", (model.hidden,))
    locations["fuse.weight"] = Location(
        f"{_PREFIX}fc.weight", (model.hidden, 2 * model.hidden)
    )  # the token's half first
    others = frozenset(name for name in held if not name.startswith(_PREFIX))
    return Layout(body, locations, others, offsets=qwen3_5.norm_offsets(locations))
