"""A block diffusion denoiser drafts: from the model's hidden states, it predicts all of a block's slots in one step."""

from collections.abc import Sequence

import numpy as np

from unmask.backends.interface import Denoiser, Guess
from unmask.decoding.decoder import GenerationParams
from unmask.decoding.speculative.drafter import Drafter, DraftRequest, DraftState
from unmask.decoding.speculative.tree import PACE, Distribution, Node
from unmask.storage import Floats

_HOPELESS = 1.15  # tokens a cycle, below which the denoiser costs more than it brings
_LONGEST_REST = 5  # cycles, after which it gets another try
_MAX_UNOBSERVED = 32


class DenoiserDrafter(Drafter):
    def __init__(self, denoiser: Denoiser, name: str) -> None:
        self.denoiser = denoiser
        self.description = f"with the denoiser {name}"
        self.hidden_layers = denoiser.hidden_layers
        self.lookahead = denoiser.block

    def start(self, params: GenerationParams, tokens: Sequence[int]) -> DraftState:
        return _Denoising(params, tokens, self.denoiser)

    def copy_page(self, source: int, target: int) -> None:
        self.denoiser.copy_page(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self.denoiser.empty_pages(pages)


class _Denoising(DraftState):
    def __init__(self, params: GenerationParams, tokens: Sequence[int], denoiser: Denoiser) -> None:
        super().__init__(params, tokens)
        self._denoiser = denoiser
        self._hidden_state: Floats | None = None  # the denoiser's own, of the last slot that it observed
        # While the denoiser rests, it is shown the model's states in bulk. Missing some can only spoil a draft.
        self._unobserved: list[Floats] = []
        self._unobserved_from = 0
        self._resting = False
        self._rested = 0  # cycles since the last block
        self._usual_tokens = 2.0  # that a cycle with a block delivers
        self._block: Floats | None = None
        self._paths: dict[Node, Floats] = {}  # the denoiser's memory of the way to each node

    def update(self, accepted: Sequence[int]) -> None:
        super().update(accepted)
        if not self._rested:
            self._usual_tokens += PACE * (len(accepted) - self._usual_tokens)

    def observe(self, pages: Sequence[int], start: int, hidden_states: Floats) -> None:
        if start != self._unobserved_from + len(self._unobserved):
            self._unobserved = []
            self._unobserved_from = start
        self._unobserved.extend(hidden_states)
        if not self._resting or len(self._unobserved) >= _MAX_UNOBSERVED:
            self._catch_up(pages)

    def release(self) -> None:
        self._unobserved = []
        self._resting = False

    def _catch_up(self, pages: Sequence[int]) -> None:
        start = self._unobserved_from
        if following := self.tokens[start + 1 : start + 1 + len(self._unobserved)]:
            states = np.array(self._unobserved[: len(following)])
            self._hidden_state = self._denoiser.observe(pages, start, states, following)
        self._unobserved = []

    def _begin(self, request: DraftRequest, anchor: int) -> None:
        # Denoising costs about a row, which is a loss under load, and while its drafts keep failing.
        crowded = request.budget.time(3) > 1.45 * request.budget.time(1)
        failing = self._usual_tokens < _HOPELESS and self._rested < _LONGEST_REST
        self._resting = crowded or failing
        if not self._resting:
            self._catch_up(request.pages)
        self._block = None if self._resting else self._denoise(request.pages, anchor)
        self._rested = self._rested + 1 if self._block is None else 0
        self._paths.clear()

    def _denoise(self, pages: Sequence[int], anchor: int) -> Floats | None:
        known = self.tokens[anchor:]
        if self._hidden_state is None or len(known) > self._denoiser.block or self.context.is_sure:
            return None
        suggested, match = self.context.continuation(self._denoiser.block - 1)
        noisy = [known[0], *suggested]
        fits = noisy[: len(known)] == known
        return self._denoiser.denoise(pages, anchor, self._hidden_state, noisy if fits else known, match)

    def _predict(self, nodes: list[Node], guesses: list[list[Guess]], depth: int) -> list[Distribution]:
        """The denoiser's within its block, and the context's beyond it."""
        if self._block is None or depth >= len(self._block):
            return super()._predict(nodes, guesses, depth)
        before = np.array([self._paths[node.parent] for node in nodes if node.parent]) if depth else None
        tokens = [node.token for node in nodes]
        paths, distributions = self._denoiser.refine(self._block[depth], before, tokens, guesses)
        self._paths.update(zip(nodes, paths, strict=True))
        return distributions
