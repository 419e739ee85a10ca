"""Runs an Architecture with PyTorch. Unless it routes to experts, the host waits for the device once in a pass."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from unmask.backends.interface import Segment, SegmentOutput
from unmask.backends.torch import conditioning, layers
from unmask.backends.torch.attention import LayeredAttention
from unmask.backends.torch.device import DeviceBackend
from unmask.backends.torch.products import Weights
from unmask.backends.torch.recurrence import Recurrence
from unmask.backends.torch.sampling import Reads, read_logits, tempered
from unmask.backends.torch.transfer import sent
from unmask.errors import UnavailableError

if TYPE_CHECKING:  # a pass needs only PyTorch and NumPy
    from unmask.loading.checkpoint import Checkpoint
    from unmask.loading.tensors import StoredTensors


# Rounding a router would change which experts it chooses, and an error in a decay would last.
_EXACT = (".router.", ".decay.shift", ".decay.log_rate")


class TorchBackend(DeviceBackend):
    is_compiled = False

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        try:
            self._records: list[dict[int, Tensor]] = [{} for _ in segments]
            self._expected: list[Tensor] = []
            outputs = self._outputs(segments, *self._forward(segments))
            if self._expected:  # each row of a canvas has one read
                carries = torch.cat(self._expected).split([len(segment.logits_requests) for segment in segments])
                outputs = [own._replace(carry=carry) for own, carry in zip(outputs, carries, strict=True)]
            return [own._replace(record=record or None) for own, record in zip(outputs, self._records, strict=True)]
        except torch.OutOfMemoryError:
            pass  # raised from here, the error would keep the pass's tensors alive
        raise UnavailableError(f"{self.device} ran out of memory; shorten the request, or send it again later.")

    def _forward(self, segments: Sequence[Segment]) -> tuple[Tensor, Mapping[int, Tensor]]:
        """The last layer's output, and that of the layers that a segment wants."""
        shape = self.architecture
        rows = [(row.token, row.position, own.adapted, own.denoising) for own in segments for row in own.rows]
        tokens, positions, adapted, denoising = torch.tensor(rows, device=self.device).T
        turns = {rope: layers.turn_at(rope, positions) for rope in shape.ropes}
        attend = LayeredAttention(shape, segments, self._layer_caches, self.device)
        traits = layers.row_traits(shape, positions, adapted if any(segment.adapted for segment in segments) else None)
        hidden_layers = {layer for segment in segments for layer in segment.hidden_layers}
        if shape.state_elements:
            self._recurrence.begin(segments)
            traits = traits._replace(recur=functools.partial(self._recur, segments))

        x = layers.embed(self.tensors, tokens, shape)
        embeddings = layers.layer_embeddings(self.tensors, tokens, x, shape) if shape.layer_embedding else None
        weights: Weights = self.tensors
        if shape.self_conditioning:
            noisy = denoising[:, None] != 0
            x = conditioning.conditioned(weights, x, conditioning.gather_carries(segments, x.clone()), noisy, shape)
            scales = (conditioning.output_scale(weights, layer, noisy) for layer in range(shape.layers))
            weights = ChainMap({name: own for scale in scales for name, own in scale.items()}, self.tensors)
        states = {}
        for layer, spec in enumerate(shape.specs):
            own = traits if embeddings is None else traits._replace(layer_embedding=embeddings[:, layer])
            x = layers.run_layer(weights, layer, x, shape, turns[shape.heads_of(spec).rope], attend, own)
            if layer in hidden_layers:
                states[layer] = x
        return x, states

    def _sample(self, x: Tensor, rows: Sequence[int], reads: Reads, top: int) -> Tensor:
        logits = self.logits(x[sent(np.array(rows), self.device)])
        picks = read_logits(logits, reads, top)
        if self.architecture.self_conditioning:
            drawn_from = tempered(logits, [segment.sampling for segment, _ in reads])
            self._expected.append(conditioning.expected(self.tensors, drawn_from, self.architecture))
        return picks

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
        if elements := self.architecture.state_elements:
            states = self._zeros((self.cache_sizes.states, elements), torch.float32)
            self._recurrence = Recurrence(self.architecture, self.tensors, states)

    def on_device(self, tensors: StoredTensors, names: Iterable[str]) -> dict[str, Tensor]:
        dtypes = {name: torch.float32 if any(part in name for part in _EXACT) else self.dtype for name in names}
        return {name: torch.from_numpy(tensors.read(name)).to(self.device, dtype) for name, dtype in dtypes.items()}
