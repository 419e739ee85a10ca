"""The diffusion transformer of MDLM and SEDD. It keeps no cache, so a segment is always a whole text."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from unmask.backends.interface import MASK_LOGIT, Segment, SegmentOutput
from unmask.backends.torch import layers
from unmask.backends.torch.device import DeviceBackend
from unmask.families import dit
from unmask.loading.checkpoint import Checkpoint


class DiTBackend(DeviceBackend):
    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        x = torch.cat([self._states(segment) for segment in segments])
        return [SegmentOutput(samples) for samples in self._read(segments, x)]

    def logits(self, x: Tensor) -> Tensor:
        """The last element of a row is added to all its logits."""
        logits = layers.linear(self._weights, "output_layer.linear", x[:, :-1].to(self.dtype)).float() + x[:, -1:]
        logits[:, -1] = MASK_LOGIT
        return logits

    def _load(self, checkpoint: Checkpoint) -> int:
        self._reading = dit.reading(checkpoint.config)
        self._weights = {
            name: torch.from_numpy(checkpoint.read(name)).to(self.device, self.dtype) for name in checkpoint.names
        }
        return sum(weight.nbytes for weight in self._weights.values())

    def _states(self, segment: Segment) -> Tensor:
        shape = self.architecture
        if any((row.position, row.kv_len) != (at, len(segment.rows)) for at, row in enumerate(segment.rows)):
            raise ValueError("a diffusion transformer reads its whole text in every pass")
        condition = self._condition(segment.noise if self._reading.told_noise else 0.0)
        turn = layers.turn_at(shape.rope, torch.arange(len(segment.rows), device=self.device))
        x = self._weights["vocab_embed.embedding"][[row.token for row in segment.rows]]
        for index in range(shape.layers):
            x = self._block(f"blocks.{index}", x, condition, turn)
        shift, scale = layers.linear(self._weights, "output_layer.adaLN_modulation", condition).chunk(2)
        x = self._modulated("output_layer.norm_final", x, shift, scale).float()
        offset = -math.log(math.expm1(segment.noise) * (shape.vocabulary - 1)) if self._reading.scaled else 0.0
        return functional.pad(x, (0, 1), value=offset)

    def _condition(self, noise: float) -> Tensor:
        half = dit.NOISE_FEATURES // 2
        angles = noise * 10_000 ** -(torch.arange(half, device=self.device) / half)
        x = torch.cat([angles.cos(), angles.sin()]).to(self.dtype)
        for name in ("sigma_map.mlp.0", "sigma_map.mlp.2"):
            x = functional.silu(layers.linear(self._weights, name, x))
        return x

    def _block(self, block: str, x: Tensor, condition: Tensor, turn: layers.Turn) -> Tensor:
        def linear(name: str, x: Tensor) -> Tensor:
            return layers.linear(self._weights, f"{block}.{name}", x)

        for_attention, for_mlp = linear("adaLN_modulation", condition).unflatten(0, (2, 3, -1))
        shift, scale, gate = for_attention
        qkv = linear("attn_qkv", self._modulated(f"{block}.norm1", x, shift, scale))
        queries, keys, values = qkv.unflatten(1, (3, self.architecture.heads, -1)).unbind(1)
        q, k, v = (part.transpose(0, 1)[None] for part in (_turned(queries, turn), _turned(keys, turn), values))
        attended = functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
        x = x + gate * linear("attn_out", attended)

        shift, scale, gate = for_mlp
        inner = linear("mlp.0", self._modulated(f"{block}.norm2", x, shift, scale))
        return x + gate * linear("mlp.2", functional.gelu(inner, approximate="tanh"))

    def _modulated(self, norm: str, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        normed = functional.layer_norm(x, x.shape[1:], self._weights[f"{norm}.weight"], eps=self.architecture.eps)
        return normed * (1 + scale) + shift


def _turned(x: Tensor, turn: layers.Turn) -> Tensor:
    cos, sin = turn
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)
