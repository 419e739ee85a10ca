"""How likely the model finds each of some given texts. Nothing is generated."""

from collections.abc import Sequence
from dataclasses import dataclass

from unmask.backends.interface import LogitsRequest, Row, Segment, SegmentOutput, causal_rows, tree_rows
from unmask.decoding.decoder import Budget, Decoder, GenerationParams, token_of

MAX_ENDING = 62  # tokens, since a row's tree mask has 63 bits


@dataclass(frozen=True)
class Fork:
    prompt: Sequence[int]
    endings: Sequence[Sequence[int]]  # each is scored as if it alone followed the prompt


def shared_length(texts: Sequence[Sequence[int]]) -> int:
    """Of the start that they all have."""
    columns = zip(*texts, strict=False)
    return next((at for at, tokens in enumerate(columns) if len(set(tokens)) > 1), min(map(len, texts)))


class ScoringDecoder(Decoder):
    """`params.prompt` is how all the forks' prompts begin, and is read once.

    The rest of each prompt takes its turn in the slots past that, and its endings hang from it as a tree.
    """

    cache_kind = "causal"

    def __init__(self, params: GenerationParams, forks: Sequence[Fork]) -> None:
        super().__init__(params)
        self.scores: list[list[float]] = [[] for _ in forks]  # the log-probability of each ending
        self._forks = forks
        self._at = 0  # the fork in hand
        self._shared = len(params.prompt) - 1  # the last token is left out, since it may be the root of a tree
        self._own = 0  # slots past the shared ones that hold this fork's prompt
        self._planned: Sequence[Sequence[int]] = ()
        self._slots = max(len(fork.prompt) for fork in forks) + MAX_ENDING

    @property
    def done(self) -> bool:
        return self._at == len(self._forks)

    @property
    def prefill_left(self) -> int:
        """All of the work counts as reading, so it takes turns as a long prompt does."""
        forks = self._forks[self._at :]
        own = sum(len(fork.prompt) - self._shared + sum(map(len, fork.endings)) for fork in forks)
        return self._shared - self.cached + own - self._own

    def slots_needed(self, rows: int) -> int:
        return self._slots

    def release(self) -> None:
        self._own = 0

    def plan(self, pages: Sequence[int], budget: Budget) -> Segment:
        fork = self._forks[self._at]
        start = self.cached + self._own
        root = len(fork.prompt) - 1
        stop = (
            self._shared if start < self._shared else root
        )  # a recurrent layer can go back only to where a pass ended
        rows = causal_rows(fork.prompt[start : min(stop, start + budget.rows)], start)
        self._planned = self._next_endings(budget.rows - len(rows)) if start + len(rows) == root else ()
        return _with_tree(pages, rows, fork.prompt, self._planned) if self._planned else Segment(pages, rows, [])

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        fork = self._forks[self._at]
        read = min(self.cached + self._own + len(segment.rows), len(fork.prompt) - 1)
        self.cached = min(read, self._shared)
        self._own = read - self.cached

        logprobs = []
        for sample in output.samples:
            assert sample is not None
            token_of(sample)  # raises if the logits were not finite
            assert sample.scored is not None
            logprobs.append(sample.scored)
        scores = self.scores[self._at]
        for ending in self._planned:
            scores.append(sum(logprobs[: len(ending)]))
            del logprobs[: len(ending)]
        if len(scores) == len(fork.endings):
            self._at += 1
            self._own = 0

    def _next_endings(self, rows: int) -> list[Sequence[int]]:
        """As many as fit, and at least one."""
        first, *others = self._forks[self._at].endings[len(self.scores[self._at]) :]
        taken = [first]
        room = min(rows, MAX_ENDING) - len(first)
        for ending in others:
            room -= len(ending)
            if room < 0:
                break
            taken.append(ending)
        return taken


def _with_tree(
    pages: Sequence[int], rows: list[Row], prompt: Sequence[int], endings: Sequence[Sequence[int]]
) -> Segment:
    """The prompt's last token is the root. An ending's last token is only scored, so it needs no row."""
    tokens = [prompt[-1]]
    parents = [-1]
    wanted = []
    for first, *rest in endings:
        parent = 0
        token = first
        for following in rest:
            wanted.append(LogitsRequest(len(rows) + parent, score=token))
            tokens.append(token)
            parents.append(parent)
            parent = len(tokens) - 1
            token = following
        wanted.append(LogitsRequest(len(rows) + parent, score=token))
    return Segment(pages, rows + tree_rows(tokens, parents, len(prompt) - 1), wanted)
