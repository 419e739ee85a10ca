"""Runs an Architecture with PyTorch. Unless it routes to experts, the host waits for the device once in a pass."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from unmask.backends.interface import Segment, SegmentOutput
from unmask.backends.torch import layers
from unmask.backends.torch.attention import PagedAttention
from unmask.backends.torch.device import DeviceBackend
from unmask.errors import UnavailableError

if TYPE_CHECKING:  # a pass needs only PyTorch and NumPy
    from unmask.loading.checkpoint import Checkpoint
    from unmask.loading.tensors import StoredTensors


class TorchBackend(DeviceBackend):
    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        try:
            return self._outputs(segments, *self._forward(segments))
        except torch.OutOfMemoryError:
            pass  # raised from here, the error would keep the pass's tensors alive
        raise UnavailableError(f"{self.device} ran out of memory; shorten the request, or send it again later.")

    def _forward(self, segments: Sequence[Segment]) -> tuple[Tensor, Mapping[int, Tensor]]:
        """The last layer's output, and that of the layers that a segment wants."""
        shape = self.architecture
        rows = [(row.token, row.position, segment.adapted) for segment in segments for row in segment.rows]
        tokens, positions, adapted = torch.tensor(rows, device=self.device).T
        turn = layers.turn_at(shape.rope, positions)
        attend = PagedAttention(segments, self._caches[0], self.device)
        traits = layers.row_traits(shape, positions, adapted if any(segment.adapted for segment in segments) else None)
        hidden_layers = {layer for segment in segments for layer in segment.hidden_layers}

        x = self.tensors["embed.weight"][tokens]
        states = {}
        for layer in range(shape.layers):
            x = layers.run_layer(self.tensors, layer, x, shape, turn, attend, traits)
            if layer in hidden_layers:
                states[layer] = x
        return x, states

    def logits(self, x: Tensor) -> Tensor:
        return layers.logits(self.tensors, x, self.architecture.eps)

    def _load(self, checkpoint: Checkpoint) -> int:
        names = [name for name in checkpoint.names if not (name == "head.weight" and checkpoint.tied)]
        self.tensors = self.on_device(checkpoint, names)
        size = sum(tensor.nbytes for tensor in self.tensors.values())
        self.tensors.setdefault("head.weight", self.tensors["embed.weight"])
        return size

    def _cache_sizes(self) -> list[tuple[int, int, int]]:
        return [(self.architecture.layers, self.architecture.kv_heads, self.architecture.head_dim)]

    def on_device(self, tensors: StoredTensors, names: Iterable[str]) -> dict[str, Tensor]:
        # Rounding a router would change which experts it chooses.
        dtypes = {name: torch.float32 if ".router." in name else self.dtype for name in names}
        return {name: torch.from_numpy(tensors.read(name)).to(self.device, dtype) for name, dtype in dtypes.items()}
