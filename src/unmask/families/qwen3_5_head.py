"""The multi-token head in Qwen3.5's checkpoints: one more layer of gated attention, before the model's own head."""

from collections.abc import Collection
from dataclasses import replace

from unmask.families import qwen3_5
from unmask.families.architecture import Architecture, Shapes
from unmask.families.config import Config
from unmask.families.layout import Layout, Location, usual_layout

_OUTER = {
    "token_norm.weight": "mtp.pre_fc_norm_embedding.weight",
    "state_norm.weight": "mtp.pre_fc_norm_hidden.weight",
    "fuse.weight": "mtp.fc.weight",
    "norm.weight": "mtp.norm.weight",
}


def architecture(config: Config, model: Architecture) -> Architecture | None:
    """None for another family."""
    spec = next((spec for spec in model.specs if not spec.recurrence), None)
    return replace(model, specs=(spec,)) if spec and config.architecture in qwen3_5.CLASSES else None


def outer_shapes(body: Architecture) -> Shapes:
    """Of the tensors around its layer."""
    return dict.fromkeys(_OUTER, (body.hidden,)) | {"fuse.weight": (body.hidden, 2 * body.hidden)}


def layout(config: Config, body: Architecture, held: Collection[str]) -> Layout | None:
    """None if the checkpoint was saved without it."""
    if _OUTER["fuse.weight"] not in held:
        return None
    names = replace(qwen3_5.names(body).under("mtp"), stacked="mtp.layers.0.mlp.experts.gate_up_proj" in held)
    usual = usual_layout(config, body, names).locations
    locations = {name: place for name, place in usual.items() if name.startswith("layers.")}
    locations |= {name: Location(_OUTER[name], shape) for name, shape in outer_shapes(body).items()}
    others = frozenset(name for name in held if not name.startswith("mtp."))
    return Layout(body, locations, others, offsets=qwen3_5.norm_offsets(locations))
