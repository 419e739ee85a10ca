"""A diffusion denoiser drafts a block, and one pass of the autoregressive model checks it.

The model picks a token at the root of the draft tree. If a child holds that token, the child's row was
computed from the right text, so its pick is valid too, and so on down. The answer is the model's own.
"""

from collections.abc import Sequence

import numpy as np

from unmask.backends.interface import Backend, LogitsRequest, Segment, SegmentOutput, causal_rows, tree_rows
from unmask.decoding.decoder import Budget, GenerationParams, Place
from unmask.decoding.plain import PlainDecoder
from unmask.decoding.speculative.tree import Drafter, Node
from unmask.storage import Floats

_MAX_UNOBSERVED = 32


class VerifiedDecoder(PlainDecoder):
    """Without a denoiser, it drafts from the context alone."""

    def __init__(self, params: GenerationParams, backend: Backend) -> None:
        super().__init__(params)
        self._backend = backend
        self._denoiser = backend.denoiser
        self._drafter = Drafter(self.tokens, params.sampling, self._denoiser, params.prediction)
        self._hidden_state: Floats | None = None
        # While the denoiser sits out, it is shown the model's states in bulk. Missing some can only spoil a draft.
        self._unobserved: dict[int, Floats] = {}
        self._resting = False
        self._nodes: list[Node] = []
        if self._denoiser:
            self.cache_kind = "causal, with the denoiser's keys"

    def slots_needed(self, rows: int) -> int:
        return len(self.tokens) + max(rows, self._denoiser.block if self._denoiser else 0)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        self._nodes = []
        if self.cached - 1 not in self._unobserved:  # the pages were taken away
            self._unobserved.clear()
        self._resting = not self.prefill_left and self._drafter.rests_denoiser(budget)
        if not self._resting:
            self._observe(pages)
        segment = super().plan(pages, budget) if self.prefill_left else self._plan_draft(pages, budget)
        segment.hidden_layers = self._denoiser.hidden_layers if self._denoiser else ()
        return segment

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        start = self.cached
        if self._nodes:
            kept = self._take_draft(segment, output)
        else:
            kept = list(range(len(segment.rows)))
            super().take(segment, output)
        following = self.tokens[start + 1 : self.cached + 1]
        if self._denoiser and output.states is not None and following:
            self._unobserved.update(enumerate(output.states[kept[: len(following)]], start))
        if not self._resting or self.done or len(self._unobserved) >= _MAX_UNOBSERVED:
            self._observe(segment.pages)

    def draft(self) -> list[Place]:
        """The likeliest path through the tree that is being checked."""
        path = self._nodes[:1]
        for node in self._nodes:
            if node.parent is path[-1]:
                path.append(node)
        return [Place(node.token, node.probability) for node in path[1:]]

    def _observe(self, pages: Sequence[int]) -> None:
        if self._denoiser and self._unobserved:
            start, states = min(self._unobserved), np.array(list(self._unobserved.values()))
            self._hidden_state = self._denoiser.observe(
                pages, start, states, self.tokens[start + 1 : start + 1 + len(states)]
            )
            self._unobserved.clear()

    def _plan_draft(self, pages: Sequence[int], budget: Budget) -> Segment:
        forced = causal_rows(self.tokens[self.cached : -1], self.cached)
        hidden_state, depth_limit = None if self._resting else self._hidden_state, self.end - len(self.tokens) - 1
        self._nodes = nodes = self._drafter.draft(
            pages, hidden_state, budget, depth_limit, self.constraint, len(forced)
        )
        index_of = {node: index for index, node in enumerate(nodes)}
        parents = [index_of[node.parent] if node.parent else -1 for node in nodes]
        rows = tree_rows([node.token for node in nodes], parents, len(self.tokens) - 1)
        logits_requests = [
            node.constraint.apply(LogitsRequest(index, self.params.sampling.key(row.position + 1), parent))
            for index, (node, row, parent) in enumerate(zip(nodes, rows, parents, strict=True), len(forced))
        ]
        return Segment(pages, forced + rows, logits_requests, self.params.sampling, self.params.top)

    def _take_draft(self, segment: Segment, output: SegmentOutput) -> list[int]:
        """Keeps the rows on the path that the model took, and returns them."""
        samples = {
            wanted.row: sample for wanted, sample in zip(segment.logits_requests, output.samples, strict=True) if sample
        }
        kept = [*range(min(samples)), *samples]
        if kept[-1] >= len(kept):
            self._backend.keep(segment.pages, [self.cached + row for row in kept], self.cached)
        self._drafter.learn([sample.token for sample in samples.values()])
        for sample in samples.values():
            self.settle(sample)
        self.cached += len(kept)
        self._end_step()
        return kept
