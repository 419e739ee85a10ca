"""Attention in training: within one text, and for many noisy blocks that share one clean text."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from unmask.backends.torch.layers import Attend


def attend_blocks(
    queries: Tensor, own_keys: Tensor, own_values: Tensor, keys: Tensor, values: Tensor, anchors: Tensor
) -> Tensor:
    """Each block, [blocks, slots, heads, dim], sees itself and the context, [places, heads, dim], before its anchor."""
    queries = queries.unflatten(2, (keys.shape[1], -1)) * queries.shape[-1] ** -0.5  # groups share keys
    hidden = torch.arange(len(keys), device=keys.device) >= anchors[:, None, None, None]
    to_context = torch.einsum("bshgd,chd->hbsgc", queries, keys) + torch.where(hidden, -math.inf, 0)
    to_block = torch.einsum("bshgd,bthd->hbsgt", queries, own_keys)
    weights = torch.cat([to_context, to_block], dim=-1).softmax(dim=-1).to(values.dtype)
    of_context, of_block = weights.split([len(keys), queries.shape[1]], dim=-1)
    mixed = torch.einsum("hbsgc,chd->bshgd", of_context, values)
    return (mixed + torch.einsum("hbsgt,bthd->bshgd", of_block, own_values)).flatten(2, 3).flatten(0, 1)


def attend_causally(lengths: Sequence[int]) -> Attend:
    """For texts of these lengths, whose rows follow one another."""

    def attend(_: int, *parts: Tensor) -> Tensor:
        texts = zip(*(part.split(list(lengths)) for part in parts), strict=True)
        return torch.cat([attend_within(text, None) for text in texts])

    return attend


def attend_within(parts: tuple[Tensor, ...], visible: Tensor | None) -> Tensor:
    """Within one text, causally unless `visible` is given."""
    queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
    visible = None if visible is None else visible[: len(parts[0]), : len(parts[0])]
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=visible is None, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)
