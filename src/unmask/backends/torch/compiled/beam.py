"""A beam search in which the device writes each pass's rows itself. The host only waits for the whole tree."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unmask.backends.beams import WIDTH, Branch
from unmask.backends.interface import Row, Segment, causal_rows
from unmask.backends.torch.compiled.backend import CompiledBackend
from unmask.backends.torch.compiled.graphs import Graphs, compiled
from unmask.backends.torch.compiled.stack import Rows
from unmask.backends.torch.transfer import fill, received, sent


class BeamBackend(CompiledBackend):
    most_beams = 0

    def compile(self, buckets: Sequence[int] | None = None) -> list[Callable[[], object]]:
        calls = super().compile(buckets)
        stack, head = self.compiled
        most = head.buckets[-1]
        self.most_beams = most // WIDTH
        self._scores = torch.zeros(most, device=self.device)
        self._temperature = torch.ones(1, device=self.device)
        self._in_order = torch.arange(most, device=self.device)
        advance = compiled(_advance)
        self._advance = Graphs(
            lambda bucket: advance(head.latest_logits, self._temperature, self._scores[:bucket], stack.rows(bucket)),
            self.device,
        )
        text = Segment([0], causal_rows([0], 0), [])
        return [*calls, *(partial(self.search, [text] * (size // WIDTH), 1, 1.0) for size in reversed(head.buckets))]

    @torch.no_grad()
    def search(self, segments: Sequence[Segment], depth: int, temperature: float) -> list[list[Branch]]:
        stack, head = self.compiled
        x, _ = self._forward(segments)
        bucket = next(size for size in head.buckets if size >= WIDTH * len(segments))
        # Spare beams repeat the last one. Each begins as WIDTH copies of its text's end, of which only one counts.
        beams = np.minimum(np.arange(bucket // WIDTH), len(segments) - 1)
        ends = np.cumsum([len(segment.rows) for segment in segments]) - 1
        head.logits(x, sent(ends[beams].repeat(WIDTH), self.device))
        stack.load([_beginning(segments[beam]) for beam in beams])
        fill(self._scores, np.where(np.arange(bucket) % WIDTH, -math.inf, 0))
        fill(self._temperature, np.array([temperature]))

        levels = [self._advance(bucket).clone()]
        for _ in range(1, depth):
            head.logits(stack.run(bucket)[-1], self._in_order[:bucket])
            levels.append(self._advance(bucket).clone())
        [trees] = received([torch.cat(levels, dim=1)[: len(segments)]])
        return [
            [
                Branch(max(-1, (index // WIDTH - 1) * WIDTH + int(parent)), int(token), logprob)
                for index, (parent, token, logprob) in enumerate(tree)
            ]
            for tree in trees.tolist()
        ]


def _beginning(text: Segment) -> Segment:
    """Rows from which `_advance` steps to the first slots after the text."""
    end = text.rows[-1]
    rows = [Row(end.token, end.position, end.slot + 1 - WIDTH + index, end.kv_len) for index in range(WIDTH)]
    return dataclasses.replace(text, rows=rows)


def _advance(logits: Tensor, temperature: Tensor, scores: Tensor, columns: Tensor) -> Tensor:
    """Replaces each beam's rows and scores by its best children's. Returns [beams, WIDTH, parent or token or score]."""
    children = (logits / temperature).log_softmax(dim=1).topk(WIDTH)
    best = (scores[:, None] + children.values).view(-1, WIDTH * WIDTH).topk(WIDTH)
    parents = best.indices // WIDTH
    tokens = children.indices.view(-1, WIDTH * WIDTH).gather(1, best.indices)

    rows = Rows(*columns.T)
    slots = rows.slots + WIDTH
    ancestors = rows.tree_masks.reshape(-1, WIDTH).gather(1, parents).flatten()
    masks = ancestors | torch.ones_like(slots) << (slots - rows.kv_lens)
    rows = rows._replace(tokens=tokens.flatten(), slots=slots, tree_masks=masks)
    rows = rows._replace(positions=rows.positions + 1, window_ends=rows.window_ends + 1)
    columns.copy_(torch.stack([*rows], dim=1))
    scores.copy_(best.values.flatten())
    return torch.stack([parents.float(), tokens.float(), best.values], dim=2)
