"""Published shapes, filled with random weights on the device."""

from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from unmask.backends.torch.compiled.backend import CompiledBackend
from unmask.families.architecture import Architecture, Diffusion, Experts, Heads, LayerSpec, Rope


def _rope(theta: float, head_dim: int) -> Rope:
    return Rope(tuple(theta ** (-pair / head_dim) for pair in range(0, head_dim, 2)))


_GEMMA = LayerSpec(
    mlp=2112,
    experts=Experts(count=128, chosen=8, mlp=704, scores="softmax", apart=True),
    qk_norm=True,
    value_norm=True,
    post_norms=True,
    scaled=True,
)
_SLIDING = replace(_GEMMA, window=1024)
_FULL = replace(_GEMMA, heads=Heads(2, 512, _rope(1e6, 512)), keys_as_values=True)

SHAPES = {
    "SmolLM3-3B": Architecture(
        vocabulary=128256,
        hidden=2048,
        specs=tuple(LayerSpec(11008, rotary=layer % 4 < 3) for layer in range(36)),
        heads=16,
        kv_heads=4,
        head_dim=128,
        eps=1e-6,
        rope=_rope(5e6, 128),
        context=65536,
    ),
    "LLaDA-8B": Architecture(
        vocabulary=126464,
        hidden=4096,
        specs=(LayerSpec(12288),) * 32,
        heads=32,
        kv_heads=32,
        head_dim=128,
        eps=1e-5,
        rope=_rope(5e5, 128),
        context=4096,
        diffusion=Diffusion("llada", "full", 126336),
    ),
    "DiffusionGemma": Architecture(
        vocabulary=262144,
        hidden=2816,
        specs=((_SLIDING,) * 5 + (_FULL,)) * 5,
        heads=16,
        kv_heads=8,
        head_dim=256,
        eps=1e-6,
        rope=_rope(1e4, 256),
        context=262144,
        diffusion=Diffusion("diffusion-gemma", "causal", None, 256),
        activation="gelu",
        embedding_scale=2816**0.5,
        score_scale=1.0,
        logit_cap=30.0,
        self_conditioning=2112,
    ),
}


def shrunk(shape: Architecture) -> Architecture:
    """One layer of each kind, and narrow."""
    specs = tuple(
        replace(spec, mlp=64, experts=spec.experts and replace(spec.experts, count=16, mlp=32))
        for spec in dict.fromkeys(shape.specs)
    )
    return replace(shape, vocabulary=512, hidden=64, specs=specs, self_conditioning=min(shape.self_conditioning, 64))


def weights_read(shape: Architecture, rows: int) -> float:
    """How many a step must read. Of the experts, that is those that its rows choose, if they choose at random."""
    idle = 0.0
    for experts in filter(None, (spec.experts for spec in shape.specs)):
        idle += 3 * experts.count * experts.mlp * shape.hidden * (1 - experts.chosen / experts.count) ** rows
    for_the_carry = shape.vocabulary * shape.hidden * bool(shape.self_conditioning)
    return shape.weight_count - idle + for_the_carry


class RandomBackend(CompiledBackend):
    def __init__(self, name: str, shape: Architecture, device: str, weights: str, pages: int) -> None:
        checkpoint: Any = SimpleNamespace(name=name, architecture=shape, names=list(shape.shapes()), tied=False)
        super().__init__(checkpoint, device, weights, torch.get_num_threads(), lambda _: pages)

    def on_device(self, tensors: object, names: Iterable[str]) -> dict[str, Tensor]:
        sizes = self.architecture.shapes()

        def random(name: str) -> Tensor:
            tensor = torch.ones(
                sizes[name], dtype=torch.float32 if ".router." in name else self.dtype, device=self.device
            )
            return tensor.normal_(0, sizes[name][1] ** -0.5) if tensor.ndim == 2 else tensor

        return {name: random(name) for name in names}
