"""A model's own multi-token head, which lies among its weights."""

from unmask.families import qwen3_5_head
from unmask.families.layout import Layout
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tensors import StoredTensors


class HeadWeights(StoredTensors):
    """Its tensors are `layers.0.*` and `norm.weight`, after `fuse`, which joins a normed token and a normed state."""

    def __init__(self, model: Checkpoint, layout: Layout) -> None:
        super().__init__(f"the multi-token head of {model.name}", layout, model._weights)
        self.model = model

    @property
    def weight_count(self) -> int:
        shape = self.architecture
        return shape.layer_weight_count(shape.specs[0]) + 2 * shape.hidden**2


def find_head(model: Checkpoint) -> HeadWeights | None:
    layout = qwen3_5_head.layout(model.config, model.architecture, set(model._weights))
    return HeadWeights(model, layout) if layout else None
