"""A layer's matrix products. Where `joined` has laid weights side by side, several products run as one."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Weights = Mapping[str, Tensor]
Activation = Callable[[Tensor], Tensor]


def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    y = functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))
    if (inward := weights.get(f"{name}.inward")) is None:
        return y
    return torch.addmm(y, x @ inward.T, weights[f"{name}.outward"].T)  # a low-rank change that is being trained


def linears(weights: Weights, owner: str, parts: Sequence[str], x: Tensor) -> Sequence[Tensor]:
    """Several projections of one input."""
    together = f"{owner}.{'+'.join(parts)}"
    if f"{together}.weight" not in weights:
        return [linear(weights, f"{owner}.{part}", x) for part in parts]
    return linear(weights, together, x).split([len(weights[f"{owner}.{part}.weight"]) for part in parts], dim=-1)


def gated(weights: Weights, owner: str, x: Tensor, activation: Activation) -> Tensor:
    gate, up = linears(weights, owner, ("gate", "up"), x)
    return linear(weights, f"{owner}.down", activation(gate) * up)


def by_expert(weights: Weights, owner: str, x: Tensor, chosen: Tensor, activation: Activation) -> Tensor:
    """What its chosen experts make of each row: [rows, chosen, hidden]. An expert runs once, on all of its rows."""
    experts, order = chosen.flatten().sort()
    rows = x[order // chosen.shape[1]]
    if (down := weights.get(f"{owner}.down.weight")) is None:
        batches = enumerate(rows.split(experts.bincount().tolist()))
        outputs = torch.cat([gated(weights, f"{owner}.{index}", own, activation) for index, own in batches if len(own)])
    else:
        ends = (experts <= torch.arange(len(down), device=x.device)[:, None]).sum(1, dtype=torch.int32)
        gate, up = _grouped(rows, weights[f"{owner}.gate+up.weight"], ends).chunk(2, dim=1)
        outputs = _grouped(activation(gate) * up, down, ends)
    return torch.empty_like(outputs).index_copy(0, order, outputs).unflatten(0, chosen.shape)


@torch.library.custom_op("unmask::grouped", mutates_args=())
def _grouped(rows: Tensor, stacked: Tensor, ends: Tensor) -> Tensor:
    """An operator of our own only because the compiler would refuse PyTorch's in float32, which it does run."""
    return torch._grouped_mm(rows, stacked.transpose(1, 2), ends).contiguous()


@_grouped.register_fake
def _(rows: Tensor, stacked: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(len(rows), stacked.shape[1])


def joined(tensors: dict[str, Tensor], layer: str) -> dict[str, Tensor]:
    """One layer's weights, with those that share an input side by side and its experts stacked.

    The parts in `tensors` become views of the wholes, so that nothing is held twice.
    """

    def join(owners: Sequence[str], kind: str) -> Tensor:
        names = [f"{layer}.{owner}.{kind}" for owner in owners]
        whole = torch.cat([tensors[name] for name in names])
        tensors.update(zip(names, whole.split([len(tensors[name]) for name in names]), strict=True))
        return whole

    wholes = {}
    for group in (("q", "k", "v"), ("gate", "up")):
        parts = [part for part in group if f"{layer}.{part}.weight" in tensors]
        biases = {f"{layer}.{part}.bias" in tensors for part in parts}
        if len(parts) > 1 and len(biases) == 1:
            for kind in ("weight", "bias")[: 1 + biases.pop()]:
                wholes[f"{layer}.{'+'.join(parts)}.{kind}"] = join(parts, kind)

    routed = f"{layer}.experts."
    if count := sum(name.startswith(routed) and name.endswith(".down.weight") for name in tensors):
        for parts in (["gate", "up"], ["down"]):
            whole = join([f"experts.{index}.{part}" for index in range(count) for part in parts], "weight")
            wholes[f"{routed}{'+'.join(parts)}.weight"] = whole.unflatten(0, (count, -1))
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{layer}.")}
    return {name: tensor for name, tensor in own.items() if not name.startswith(routed)} | wholes
