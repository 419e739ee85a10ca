"""Runs an Architecture with PyTorch. Unless it routes to experts, the host waits for the device once in a pass."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from unmask.backends.interface import Segment, SegmentOutput
from unmask.backends.torch import layers
from unmask.backends.torch.attention import LayeredAttention
from unmask.backends.torch.device import DeviceBackend
from unmask.backends.torch.recurrence import Recurrence
from unmask.errors import UnavailableError

if TYPE_CHECKING:  # a pass needs only PyTorch and NumPy
    from unmask.loading.checkpoint import Checkpoint
    from unmask.loading.tensors import StoredTensors


# Rounding a router would change which experts it chooses, and an error in a decay would last.
_EXACT = (".router.", ".decay.shift", ".decay.log_rate")


class TorchBackend(DeviceBackend):
    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        try:
            self._records = [{} for _ in segments]
            outputs = self._outputs(segments, *self._forward(segments))
            return [own._replace(record=record or None) for own, record in zip(outputs, self._records, strict=True)]
        except torch.OutOfMemoryError:
            pass  # raised from here, the error would keep the pass's tensors alive
        raise UnavailableError(f"{self.device} ran out of memory; shorten the request, or send it again later.")

    def _forward(self, segments: Sequence[Segment]) -> tuple[Tensor, Mapping[int, Tensor]]:
        """The last layer's output, and that of the layers that a segment wants."""
        shape = self.architecture
        rows = [(row.token, row.position, segment.adapted) for segment in segments for row in segment.rows]
        tokens, positions, adapted = torch.tensor(rows, device=self.device).T
        turns = {rope: layers.turn_at(rope, positions) for rope in shape.ropes}
        attend = LayeredAttention(shape, segments, self._layer_caches, self.device)
        traits = layers.row_traits(shape, positions, adapted if any(segment.adapted for segment in segments) else None)
        hidden_layers = {layer for segment in segments for layer in segment.hidden_layers}
        if shape.state_elements:
            self._recurrence.begin(segments)
            traits = traits._replace(recur=functools.partial(self._recur, segments))

        x = layers.embed(self.tensors, tokens, shape)
        embeddings = layers.layer_embeddings(self.tensors, tokens, x, shape) if shape.layer_embedding else None
        states = {}
        for layer, spec in enumerate(shape.specs):
            own = traits if embeddings is None else traits._replace(layer_embedding=embeddings[:, layer])
            x = layers.run_layer(self.tensors, layer, x, shape, turns[shape.heads_of(spec).rope], attend, own)
            if layer in hidden_layers:
                states[layer] = x
        return x, states

    def _recur(self, segments: Sequence[Segment], layer: int, inputs: Tensor) -> Tensor:
        recalled = []
        shares = inputs.split([len(segment.rows) for segment in segments])
        for segment, own, record in zip(segments, shares, self._records, strict=True):
            recalled.append(self._recurrence.run(layer, segment, own))
            if len(nodes := own[segment.causal_count :]):
                record[layer] = nodes
        return torch.cat(recalled)

    @torch.no_grad()
    def replay(self, record: object, nodes: Sequence[int], source: int, target: int) -> None:
        assert isinstance(record, dict)
        self._recurrence.replay(record, nodes, source, target)

    def logits(self, x: Tensor) -> Tensor:
        return layers.logits(self.tensors, x, self.architecture.eps, self.architecture.logit_cap)

    def _load(self, checkpoint: Checkpoint) -> int:
        names = [name for name in checkpoint.names if not (name == "head.weight" and checkpoint.tied)]
        self.tensors = self.on_device(checkpoint, names)
        size = sum(tensor.nbytes for tensor in self.tensors.values())
        self.tensors.setdefault("head.weight", self.tensors["embed.weight"])
        return size

    def _open_caches(self) -> None:
        super()._open_caches()
        self._records: list[dict[int, Tensor]] = []  # of the pass in hand, for each segment
        if elements := self.architecture.state_elements:
            states = self._zeros((self.cache_sizes.states, elements), torch.float32)
            self._recurrence = Recurrence(self.architecture, self.tensors, states)

    def on_device(self, tensors: StoredTensors, names: Iterable[str]) -> dict[str, Tensor]:
        dtypes = {name: torch.float32 if any(part in name for part in _EXACT) else self.dtype for name in names}
        return {name: torch.from_numpy(tensors.read(name)).to(self.device, dtype) for name, dtype in dtypes.items()}
