"""Masked language models such as RoBERTa. They keep no cache, so a segment is always a whole text."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unmask.backends.interface import Segment, SegmentOutput
from unmask.backends.torch.device import DeviceBackend
from unmask.backends.torch.pretrained import load_pretrained, size_in_bytes
from unmask.loading.checkpoint import Checkpoint


class MaskedBackend(DeviceBackend):
    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        alike = defaultdict(list)  # texts of about the same length are padded into one call
        for index, segment in enumerate(segments):
            if any((row.position, row.kv_len) != (at, len(segment.rows)) for at, row in enumerate(segment.rows)):
                raise ValueError("a masked language model reads its whole text in every pass")
            alike[len(segment.rows).bit_length()].append(index)

        outputs: dict[int, Tensor] = {}
        for indices in alike.values():
            texts = [torch.tensor([row.token for row in segments[index].rows]) for index in indices]
            tokens = pad_sequence(texts, batch_first=True).to(self.device)
            visible = pad_sequence([torch.ones_like(text) for text in texts], batch_first=True).to(self.device)
            states = self._model(input_ids=tokens, attention_mask=visible, return_dict=True).logits
            outputs |= {index: own[: len(text)] for index, text, own in zip(indices, texts, states, strict=True)}
        x = torch.cat([outputs[index] for index in range(len(segments))])
        return [SegmentOutput(samples) for samples in self._read(segments, x)]

    def logits(self, x: Tensor) -> Tensor:
        return self._head(x).float()

    def _load(self, checkpoint: Checkpoint) -> int:
        self._model = load_pretrained(checkpoint, self.device, self.dtype, unused=_is_for_sentences)
        size = size_in_bytes(self._model)
        # The head is a third of the work, and only masks need it.
        self._head = self._model.get_output_embeddings()
        name = next(name for name, module in self._model.named_modules() if module is self._head)
        self._model.set_submodule(name, torch.nn.Identity())
        return size


def _is_for_sentences(tensor: str) -> bool:
    """What is left of BERT's second training task."""
    return "pooler." in tensor or "seq_relationship." in tensor
