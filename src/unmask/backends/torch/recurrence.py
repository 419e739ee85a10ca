"""Gated delta-rule layers in PyTorch, many rows at a time. It is the plain twin of the native core's single steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unmask.backends.interface import Segment
from unmask.backends.torch.products import Weights
from unmask.backends.torch.transfer import sent
from unmask.families.architecture import Architecture, DeltaRule

_CHUNK = 64  # rows that are solved together

Record = Mapping[int, Tensor]  # each recurrent layer's inputs for the rows of a tree


class _Lineage(NamedTuple):
    """How some rows follow each other."""

    ancestry: Tensor  # [rows, rows]: whether the second is the first, or comes before it on its path
    taps: Tensor  # [rows, taps]: the convolution's inputs, counting from those that the state has kept


class Recurrence:
    """The numbered states of all the recurrent layers, in float32."""

    def __init__(self, shape: Architecture, weights: Weights, states: Tensor) -> None:
        """`states` is [count, Architecture.state_elements]."""
        self._weights = weights
        self._rules = {index: spec.recurrence for index, spec in enumerate(shape.specs) if spec.recurrence}
        self._states = states
        shares = states.split([rule.state_elements for rule in self._rules.values()], dim=1)
        self._shares = dict(zip(self._rules, shares, strict=True))
        self._lineages: dict[tuple[tuple[int, ...], int], _Lineage] = {}

    def begin(self, segments: Sequence[Segment]) -> None:
        self._lineages.clear()
        for segment in segments:
            if segment.rows[0].slot == 0:
                self._states[segment.states[0]] = 0

    def run(self, layer: int, segment: Segment, inputs: Tensor) -> Tensor:
        """What each row recalls. Causal rows advance the state; a tree's, which may follow, leave nothing behind."""
        causal = segment.causal_count
        source, target = segment.states
        recalled = self._advance(layer, inputs[:causal], source, target)
        if nodes := segment.rows[causal:]:
            parents = tuple((row.tree_mask ^ 1 << index).bit_length() - 1 for index, row in enumerate(nodes))
            state = self._shares[layer][target if causal else source]
            recalled.append(self._solve(layer, inputs[causal:], parents, state)[0])
        return torch.cat(recalled)

    def replay(self, record: Record, nodes: Sequence[int], source: int, target: int) -> None:
        for layer, inputs in record.items():
            self._advance(layer, inputs[list(nodes)], source, target)

    def _advance(self, layer: int, inputs: Tensor, source: int, target: int) -> list[Tensor]:
        states = self._shares[layer]
        recalled = []
        for start in range(0, len(inputs), _CHUNK):
            chunk = inputs[start : start + _CHUNK]
            chain = tuple(range(-1, len(chunk) - 1))
            own, states[target] = self._solve(layer, chunk, chain, states[target if start else source])
            recalled.append(own)
        return recalled

    def _solve(self, layer: int, inputs: Tensor, parents: tuple[int, ...], state: Tensor) -> tuple[Tensor, Tensor]:
        """What the rows recall, and the state after them if they are a chain."""
        rule = self._rules[layer]
        if (parents, rule.taps) not in self._lineages:
            self._lineages[parents, rule.taps] = _lineage(parents, rule.taps, state.device)
        ancestry, taps = self._lineages[parents, rule.taps]
        convolution, shift, log_rate = (
            self._weights[f"layers.{layer}.{name}"].float()
            for name in ("convolution.weight", "decay.shift", "decay.log_rate")
        )
        size = (rule.value_heads, rule.key_dim, rule.value_dim)
        matrices, kept = state.tensor_split([size[0] * size[1] * size[2]])
        mixed, strength, decay = inputs.float().split([rule.channels, rule.value_heads, rule.value_heads], dim=1)

        history = torch.cat([kept.view(-1, rule.channels), mixed])
        convolved = functional.silu((history[taps] * convolution.T).sum(1))
        log_decay = -log_rate.exp() * functional.softplus(decay + shift)
        recalled, matrices = _delta_rule(
            *_heads(rule, convolved), strength.sigmoid().T, log_decay.T, ancestry, matrices.view(size)
        )
        return recalled.transpose(0, 1), torch.cat([matrices.flatten(), history[len(mixed) :].flatten()])


def _heads(rule: DeltaRule, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [value heads, rows, elements]."""

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(1, (rule.key_heads, -1)).repeat_interleave(rule.value_heads // rule.key_heads, dim=1)
        return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).transpose(0, 1)

    width = rule.key_heads * rule.key_dim
    queries, keys, values = convolved.tensor_split([width, 2 * width], dim=1)
    return unit(queries) * rule.key_dim**-0.5, unit(keys), values.unflatten(1, (rule.value_heads, -1)).transpose(0, 1)


def _delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, strength: Tensor, log_decay: Tensor, ancestry: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's change depends on its ancestors' changes, which makes one triangular system for each head."""
    since_start = (log_decay[:, None] * ancestry).sum(-1)
    between = (since_start[:, :, None] - since_start[:, None]).masked_fill(~ancestry, -torch.inf).exp()
    faded = since_start.exp()[..., None]
    strength = strength[..., None]
    changes = torch.linalg.solve_triangular(
        strength * between * (keys @ keys.mT),
        strength * (values - faded * (keys @ state)),
        upper=False,
        unitriangular=True,
    )
    recalled = faded * (queries @ state) + (between * (queries @ keys.mT)) @ changes
    return recalled, faded[:, -1:] * state + (keys * between[:, -1, :, None]).mT @ changes


def _lineage(parents: Sequence[int], taps: int, device: torch.device) -> _Lineage:
    ancestry = np.eye(len(parents), dtype=bool)
    inputs = np.empty((len(parents), taps), np.int64)
    for row, parent in enumerate(parents):
        inputs[row] = [*(inputs[parent, 1:] if parent >= 0 else range(taps - 1)), taps - 1 + row]
        if parent >= 0:
            ancestry[row] |= ancestry[parent]
    return _Lineage(sent(ancestry, device), sent(inputs, device))
