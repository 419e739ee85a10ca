"""A diffusion denoiser drafts a block, and one pass of the autoregressive model checks it.

The model picks a token at the root of the draft tree. If a child holds that token, the child's row was
computed from the right text, so its pick is valid too, and so on down. The answer is the model's own.
"""

from collections.abc import Sequence

from unmask.backends.interface import Backend, Read, Readout, Sampling, Segment, tree_rows
from unmask.decoding.decoder import Budget, token_of
from unmask.decoding.drafting import Drafter
from unmask.decoding.plain import PlainDecoder
from unmask.storage import Floats


class VerifiedDecoder(PlainDecoder):
    """Without a denoiser, it drafts from the context alone."""

    def __init__(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling, backend: Backend) -> None:
        super().__init__(prompt, max_tokens, sampling)
        self._backend = backend
        self._denoiser = backend.denoiser
        self._drafter = Drafter(self.tokens, sampling, self._denoiser)
        self._gist: Floats | None = None
        if self._denoiser:
            self.cache_kind = "causal, with the denoiser's keys"

    def slots_needed(self, rows: int) -> int:
        return len(self.tokens) + max(rows, self._denoiser.block if self._denoiser else 0)

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        segment = super().plan(pages, budget) if self.unread else self._plan_draft(pages, budget)
        segment.taps = self._denoiser.taps if self._denoiser else ()
        return segment

    def take(self, segment: Segment, readout: Readout) -> None:
        start = self.cached
        if self.unread:
            kept = list(range(len(segment.rows)))
            super().take(segment, readout)
        else:
            kept = self._take_draft(segment, readout)
        if self._denoiser and readout.states is not None:
            following = self.tokens[start + 1 : self.cached + 1]
            self._gist = self._denoiser.observe(segment.pages, start, readout.states[kept], following)

    def _plan_draft(self, pages: Sequence[int], budget: Budget) -> Segment:
        nodes = self._drafter.draft(pages, self._gist, budget, depth_limit=self.end - len(self.tokens) - 1)
        index_of = {node: index for index, node in enumerate(nodes)}
        parents = [index_of[node.parent] if node.parent else -1 for node in nodes]
        rows = tree_rows([node.token for node in nodes], parents, self.cached)
        reads = [Read(index, self.sampling.key(row.position + 1), parents[index]) for index, row in enumerate(rows)]
        return Segment(pages, rows, reads, self.sampling)

    def _take_draft(self, segment: Segment, readout: Readout) -> list[int]:
        """Keeps the rows on the path that the model took, and returns them."""
        path = {row: token_of(pick) for row, pick in enumerate(readout.picks) if pick}
        if max(path) >= len(path):
            self._backend.keep(segment.pages, [self.cached + row for row in path], self.cached)
        self._drafter.learn(path[0])
        self.tokens += path.values()
        self.cached += len(path)
        return list(path)
