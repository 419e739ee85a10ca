"""Self-conditioning: a noisy canvas is shown the embeddings that the step before it expected.

`noisy` is [rows, 1], so that canvases and finished text can share a pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from unmask.backends.interface import Segment
from unmask.backends.torch import layers
from unmask.backends.torch.products import Weights
from unmask.families.architecture import Architecture


def gather_carries(segments: Sequence[Segment], into: Tensor) -> Tensor:
    """A canvas's first step has nothing to go by, which counts as zeros."""
    into.zero_()
    first = 0
    for segment in segments:
        if isinstance(segment.carry, Tensor):
            into[first : first + len(segment.rows)] = segment.carry
        first += len(segment.rows)
    return into


def conditioned(weights: Weights, x: Tensor, carried: Tensor, noisy: Tensor, shape: Architecture) -> Tensor:
    shown = layers.mlp(weights, "conditioning", carried, shape.eps, layers.ACTIVATIONS[shape.activation])
    return torch.where(noisy, layers.unit_rows(x + shown, shape.eps), x)


def output_scale(weights: Weights, index: int, noisy: Tensor) -> Weights:
    """In place of the layer's one number: a canvas has another."""
    name = f"layers.{index}.output.scale"
    return {name: torch.where(noisy, weights[f"layers.{index}.canvas_output.scale"], weights[name])}


def expected(weights: Weights, tempered: Tensor, shape: Architecture) -> Tensor:
    """What is carried to the next step. It is a hundredth the size of the logits."""
    table = weights["embed.weight"]
    return tempered.softmax(dim=1).to(table.dtype) @ table * shape.embedding_scale
