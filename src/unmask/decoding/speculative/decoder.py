"""Speculative decoding: a drafter proposes a tree of tokens, and one pass of the autoregressive model checks it.

The model samples a token at the root of the tree. If a child holds that token, the child's row was computed from
the right text, so its sample is valid too, and so on down. The answer is the model's own.
"""

from collections.abc import Sequence

from unmask.backends.interface import Backend, LogitsRequest, Segment, SegmentOutput, causal_rows, tree_rows
from unmask.decoding.decoder import Budget, GenerationParams, Place
from unmask.decoding.plain import PlainDecoder
from unmask.decoding.speculative.drafter import Drafter, DraftRequest
from unmask.decoding.speculative.tree import Tree


class VerifiedDecoder(PlainDecoder):
    def __init__(self, params: GenerationParams, backend: Backend, drafter: Drafter) -> None:
        super().__init__(params)
        self._backend = backend
        self._drafter = drafter
        self._state = drafter.start(params, self.tokens)
        self._tree: Tree = []
        self._window_pages: Sequence[int] | None = None
        if drafter.hidden_layers and drafter.keeps_keys:
            self.cache_kind = "causal, with the denoiser's keys"

    def slots_needed(self, rows: int) -> int:
        return len(self.tokens) + max(rows, self._drafter.lookahead)

    def draft_request(self, pages: Sequence[int], budget: Budget) -> DraftRequest | None:
        self._tree = []
        if self.prefill_left:
            return None
        max_depth = self.end - len(self.tokens) - 1
        forced = len(self.tokens) - 1 - self.cached
        return DraftRequest(self._state, pages, budget, self.constraint, max_depth, forced, self._window_pages)

    def take_draft(self, tree: Tree) -> None:
        self._tree = tree

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        segment = self._plan_check(pages) if self._tree else super().plan(pages, budget)
        if self._tree or self._drafter.keeps_keys:
            segment.hidden_layers = self._drafter.hidden_layers
        return segment

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        start = self.cached
        self._window_pages = segment.window_pages
        if self._tree:
            kept = self._take_check(segment, output)
        else:
            kept = list(range(len(segment.rows)))
            super().take(segment, output)
        if output.states is not None:
            self._state.observe(segment.pages, start, output.states[kept])

    def release(self) -> None:
        self._state.release()

    def draft(self) -> list[Place]:
        """The likeliest path through the tree that is being checked."""
        path = self._tree[:1]
        for node in self._tree:
            if node.parent is path[-1]:
                path.append(node)
        return [Place(node.token, node.probability) for node in path[1:]]

    def _plan_check(self, pages: Sequence[int]) -> Segment:
        forced = causal_rows(self.tokens[self.cached : -1], self.cached)
        index_of = {node: index for index, node in enumerate(self._tree)}
        parents = [index_of[node.parent] if node.parent else -1 for node in self._tree]
        rows = tree_rows([node.token for node in self._tree], parents, len(self.tokens) - 1)
        sampling = self.params.sampling
        logits_requests = [
            node.constraint.apply(LogitsRequest(index, sampling.key(row.position + 1), parent))
            for index, (node, row, parent) in enumerate(zip(self._tree, rows, parents, strict=True), len(forced))
        ]
        return Segment(pages, forced + rows, logits_requests, sampling, self.params.top)

    def _take_check(self, segment: Segment, output: SegmentOutput) -> list[int]:
        """Keeps the rows on the path that the model took, and returns them."""
        answered = zip(segment.logits_requests, output.samples, strict=True)
        samples = {asked.row: sample for asked, sample in answered if sample}
        kept = [*range(min(samples)), *samples]
        self._backend.accept(segment, output, kept)
        self._state.update([sample.token for sample in samples.values()])
        for sample in samples.values():
            self.settle(sample)
        self.cached += len(kept)
        self._end_step()
        return kept
