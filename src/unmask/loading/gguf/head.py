"""A multi-token head in a GGUF file, where it is one more block after the model's."""

from dataclasses import replace

from unmask.families.architecture import Architecture
from unmask.families.layout import Layout, Location
from unmask.families.qwen3_5_head import outer_shapes
from unmask.loading.gguf.model import GgufModel
from unmask.loading.tensors import Weights

_OUTER = {
    "token_norm.weight": "nextn.enorm.weight",
    "state_norm.weight": "nextn.hnorm.weight",
    "fuse.weight": "nextn.eh_proj.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}


def head_in(file: GgufModel, model: Architecture, body: Architecture) -> tuple[Layout, Weights] | None:
    """None if the file was converted without it."""
    block = f"blk.{model.layers}."
    layer = f"layers.{model.layers}."
    longer, weights = file.weights(Layout(replace(model, specs=model.specs + body.specs)))
    if block + _OUTER["fuse.weight"] not in set(weights):
        return None
    locations = {name.replace(layer, "layers.0."): own for name, own in longer.locations.items() if layer in name}
    locations |= {name: Location(block + _OUTER[name], shape) for name, shape in outer_shapes(body).items()}
    return Layout(body, locations, frozenset(name for name in weights if not name.startswith(block))), weights
