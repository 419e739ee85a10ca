"""A model's multi-token head: among its own weights, as Qwen3.5's is, or published apart, as Gemma 4's is."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.families import gemma4_assistant, qwen3_5_head
from unmask.families.config import Config
from unmask.families.layout import Layout
from unmask.loading import hub
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tensors import StoredTensors, Weights
from unmask.storage import read_json


class HeadWeights(StoredTensors):
    """`fuse` joins a token's embedding and a state, after `token_norm` and `state_norm` if there are such.

    Then come `layers.N.*` and `norm`, and the model's `head` unless it has its own. `widen` makes the next state.
    """

    def __init__(self, name: str, layout: Layout, weights: Weights | Iterable[Path], model: Checkpoint) -> None:
        super().__init__(name, layout, weights)
        self.model = model
        self.weight_count = sum(math.prod(place.shape) for place in layout.locations.values())
        self.keeps_keys = self.architecture.specs[0].stores_kv  # else it attends to the model's


def own_head(model: Checkpoint) -> HeadWeights | None:
    name = f"the multi-token head of {model.name}"
    if not (body := qwen3_5_head.architecture(model.config, model.architecture)):
        return None
    if model.gguf:
        from unmask.loading.gguf.head import head_in

        found = head_in(model.gguf, model.architecture, body)
        return found and HeadWeights(name, *found, model)
    layout = qwen3_5_head.layout(model.config, body, set(model.weights))
    return HeadWeights(name, layout, model.weights, model) if layout else None


def published_head(source: str, model: Checkpoint) -> HeadWeights | None:
    """None if `source` names anything else, which is then for its own loader to explain."""
    config = None
    with contextlib.suppress(UnmaskError):
        if (path := hub.single_file(source, "config.json")).name == "config.json":
            config = Config(read_json(path), f"The config of {source}")
    if config is None or config.architecture not in gemma4_assistant.CLASSES:
        return None
    layout = gemma4_assistant.layout(config, model.architecture)
    return HeadWeights(f"the multi-token head {source}", layout, hub.weight_files(source, path.parent), model)
