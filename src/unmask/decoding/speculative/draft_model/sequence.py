"""One request's text in the draft model's tokens, and its pages of that model's KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from unmask.backends.interface import PAGE, Backend, Segment, SegmentOutput, causal_rows, pages_for
from unmask.backends.pages import PagePool
from unmask.decoding.decoder import Budget, GenerationParams
from unmask.decoding.speculative.draft_model.seams import LOOK_BACK
from unmask.decoding.speculative.drafter import Drafter, DraftRequest
from unmask.decoding.speculative.tree import Tree
from unmask.loading.tokenizer import Tokenizer
from unmask.storage import Floats

MAX_TREE_ROWS = 63  # as many as a row's tree mask can name
SPARE_SLOTS = 3 * PAGE  # past the text: for a tree, and for a denoiser's block past that


@dataclass(frozen=True)
class DraftModel:
    backend: Backend
    tokenizer: Tokenizer
    pool: PagePool
    drafter: Drafter  # its own, which saves it passes as it saves the large model's
    window: int  # the most tokens that it keeps
    price: float  # of one of its sweeps, in the large model's


class DraftSequence:
    def __init__(self, model: DraftModel, params: GenerationParams, prompt: Sequence[int]) -> None:
        self.model = model
        self.tokens = list(prompt)
        self.pages: list[int] = []
        self.cached = 0
        self._params = params
        self._restart()

    def _restart(self) -> None:
        self._fixed = len(self.tokens)  # these are never split again: their pages may be shared
        self._text = list(self.tokens)  # as its drafter sees it, which may end in a path of the search
        self._agreed = len(self.tokens) - 1  # how far the two are the same
        self._observed = 0
        self._state = self.model.drafter.start(GenerationParams((), 0), self._text)

    @property
    def prefill_left(self) -> int:
        """A search needs logits for the last two tokens, so those are always its own to read."""
        return len(self.tokens) - 2 - self.cached

    def extend(self, text: str) -> None:
        """The last few tokens are split again with it, since it may complete a word."""
        tokenizer = self.model.tokenizer
        open_from = max(self._fixed, len(self.tokens) - LOOK_BACK)
        before = self.tokens[open_from:]
        ending = tokenizer.decode(before)
        old = tokenizer.encode_text(ending)
        new = tokenizer.encode_text(ending + text)
        same = common_length(old, new)
        kept = max(open_from, len(self.tokens) - (len(old) - same))
        self.tokens[kept:] = new[same:]
        self.cached = max(0, min(self.cached, kept, len(self.tokens) - 2))
        self._agreed = min(self._agreed, kept)
        self._observed = max(0, min(self._observed, kept - 1))

    def reserve(self) -> bool:
        """Gets pages for the text and a tree, or says that there are none."""
        if (excess := len(self.tokens) - self.model.window) > 0:
            # The opening stays, since attention leans on it. Halves go at a time, so that the rest can stay cached.
            half = self.model.window // 2
            self.release()
            del self.tokens[PAGE : PAGE + -(-excess // half) * half]
            self._restart()
        if not self.pages:
            self._fixed = max(self._fixed, len(self.tokens) - LOOK_BACK)
            shareable = self.tokens[: self._fixed - 1] if self._params.cache_prompt else []
            self.cached = self._observed = self.model.pool.reuse(self._params.cache_scope, shareable, self.pages)
        return self.model.pool.grow(self.pages, pages_for(len(self.tokens) + SPARE_SLOTS))

    def release(self) -> None:
        if self.pages and self._params.cache_prompt:
            self.model.pool.remember(self._params.cache_scope, self.tokens[: self.cached], self.pages)
        self.model.pool.release(self.pages)
        self._state.release()
        self.cached = 0

    def plan_prefill(self, rows: int) -> Segment:
        tokens = self.tokens[self.cached : self.cached + min(rows, self.prefill_left)]
        return Segment(self.pages, causal_rows(tokens, self.cached), [], hidden_layers=self.model.drafter.hidden_layers)

    def take_prefill(self, rows: int, output: SegmentOutput) -> None:
        """Takes the first `rows` of a pass, which went on from what was cached."""
        if output.states is not None:
            self.observe(self.cached, output.states[:rows])
        self.cached += rows

    def keep(self, slots: Sequence[int]) -> None:
        """Takes the keys and values of the text's next tokens from where a search left them."""
        if kept := slots[: self.prefill_left]:
            self.model.backend.keep(self.pages, kept, self.cached)
            self.cached += len(kept)

    def observe(self, start: int, hidden_states: Floats) -> None:
        """Shows the draft model's own drafter its states for the text's own tokens."""
        self._follow([self.tokens[-1]])
        self._state.observe(self.pages, start, hidden_states)
        self._observed = start + len(hidden_states)

    def guess(self, path: Sequence[int], hidden_states: Floats | None, budget: Budget, max_depth: int) -> Tree:
        """What the draft model is likely to write after a path that starts in the place of the last token.

        `hidden_states` are of the token before the path, and of all of the path but its end.
        """
        self._follow(path)
        unseen = 0
        if hidden_states is not None:
            self._state.observe(self.pages, len(self.tokens) - 2, hidden_states)
            self._observed = min(self._observed, len(self.tokens) - 2)
        elif self.model.drafter.hidden_layers:
            unseen = min(len(self.tokens) - 1 - self._observed, budget.rows)
        self._state.context.rewind(len(self._text) - 1 - unseen)
        request = DraftRequest(self._state, self.pages, budget, self._state.params.constraint, max_depth, unseen)
        return self.model.drafter.propose([request])[0]

    def judge_guess(self, written: Sequence[int]) -> None:
        """Takes what the draft model did favour after the last path."""
        self._state.update(written)

    def _follow(self, path: Sequence[int]) -> None:
        self._state.context.rewind(self._agreed)
        self._text[self._agreed :] = [*self.tokens[self._agreed : -1], *path]
        self._agreed = len(self.tokens) - 1


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
