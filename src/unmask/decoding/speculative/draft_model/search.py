"""Searches the draft model's continuations, likeliest first, and restates them in the large model's tokens."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from unmask.backends.interface import LogitsRequest, SampledToken, Segment, SegmentOutput, causal_rows, tree_rows
from unmask.decoding.decoder import Budget
from unmask.decoding.speculative.draft_model.seams import HALF_A_CHARACTER, TextEnd
from unmask.decoding.speculative.draft_model.sequence import MAX_TREE_ROWS, DraftSequence
from unmask.decoding.speculative.drafter import DraftRequest
from unmask.decoding.speculative.tree import Distribution, noise_factor
from unmask.storage import Floats

Path = tuple[int, ...]

_TOP = 8
WIDTH = 2  # candidates that a pass expands, beside those that are guessed to follow the best
_GUESSED_ROWS = 8
SHARPNESS = 1.25  # the large model agrees with a favourite more often than the small one's own doubt suggests
_DOUBT = 0.5  # the power of the top tokens' total that stays with them
NEGLIGIBLE = 0.015


@dataclass(eq=False, slots=True)
class Candidate:
    path: Path  # in the draft model's tokens, from the place of the text's last one
    parent: "Candidate | None" = None
    translated: Path = ()  # what it adds to the settled text, in the large model's tokens
    probability: float = 0.0
    priority: float = 0.0  # the same, knowing the noise that the large model will sample with
    row: int | None = None  # in the draft model's tree, once a pass has been planned for it
    hidden_state: Floats | None = None
    children: dict[int, "Candidate"] = field(default_factory=dict)


class Search:
    """Its root is the last token but one: the text may end inside a token that the draft model would write whole."""

    def __init__(self, sequence: DraftSequence, settled: TextEnd, request: DraftRequest, budget: Budget) -> None:
        """`budget` is for the draft model's own passes."""
        self._sequence = sequence
        self._settled = settled
        self._request = request
        self._budget = budget
        self._start = len(sequence.tokens) - 1
        self._before = TextEnd(sequence.model.tokenizer, sequence.tokens[:-1])
        self._known = self._before.text_of(sequence.tokens[-1:])
        self._root = Candidate((), probability=1.0, priority=1.0)
        self._candidates: list[Candidate] = []  # all but the root
        self._last = self._child(self._root, sequence.tokens[-1])
        self._rows: list[Candidate] = []
        self._planned: list[Candidate] = []

    def frontier(self) -> list[Candidate]:
        """The candidates that the next pass would expand."""
        if not self._rows:
            return [self._last]
        room = min(WIDTH, MAX_TREE_ROWS - len(self._rows))
        max_length = min(self._request.max_depth, self._request.budget.rows - 1)
        unexpanded = (own for own in self._candidates if own.row is None and len(own.translated) < max_length)
        return sorted(unexpanded, key=lambda own: -own.priority)[:room]

    def plan(self, frontier: Sequence[Candidate]) -> Segment:
        sequence = self._sequence
        first_pass = not self._rows
        room = MAX_TREE_ROWS - len(self._rows)
        self._planned = [*frontier, *self._guessed_after(frontier[0])][:room]
        for candidate in self._planned:
            candidate.row = len(self._rows)
            self._rows.append(candidate)

        parents = [-1 if own.parent is None or own.parent.row is None else own.parent.row for own in self._rows]
        tree = tree_rows([own.path[-1] for own in self._rows], parents, self._start)[-len(self._planned) :]
        behind = causal_rows(sequence.tokens[sequence.cached : -1], sequence.cached)
        wanted = [LogitsRequest(len(behind) + index) for index in range(len(tree))]
        if first_pass:
            wanted.insert(0, LogitsRequest(len(behind) - 1, score=sequence.tokens[-1]))
        hidden_layers = sequence.model.drafter.hidden_layers
        return Segment(sequence.pages, behind + tree, wanted, top=_TOP, hidden_layers=hidden_layers)

    def take(self, segment: Segment, output: SegmentOutput) -> None:
        behind = len(segment.rows) - len(self._planned)
        expanded = [self._root, *self._planned] if behind else self._planned
        for candidate, wanted, sample in zip(expanded, segment.logits_requests, output.samples, strict=True):
            if output.states is not None:
                candidate.hidden_state = output.states[wanted.row]
            if sample and sample.token >= 0 and candidate.probability:
                self._expand(candidate, sample)
        self._judge_guess(self._planned[0])
        if behind:  # last, since it moves the draft model's own drafter on
            self._sequence.take_prefill(behind, output)

    def probabilities(self) -> list[float]:
        """Of the nodes that a tree could have so far."""
        return [mass for path, mass in self._masses(attrgetter("priority")).items() if path]

    def distributions(self) -> dict[Path, Distribution]:
        """For each path in the large model's tokens that the search got past, the next token."""
        masses = self._masses(attrgetter("probability"))
        distributions = defaultdict[Path, Distribution](dict)
        for path, mass in masses.items():
            if path and mass > 1e-6:
                distributions[path[:-1]][path[-1]] = min(1.0, mass / masses[path[:-1]])
        return distributions

    def hand_over(self) -> None:
        """Once the text has grown along the tree, what was computed on that path need not be computed again."""
        sequence = self._sequence
        if len(sequence.tokens) <= self._start or sequence.cached < min(self._start, len(sequence.tokens) - 2):
            return  # the text was split anew before the root
        path = [self._root]
        for token in sequence.tokens[self._start : -1]:
            if (child := path[-1].children.get(token)) is None or child.row is None:
                break
            path.append(child)
        if states := [own.hidden_state for own in path if own.hidden_state is not None]:
            sequence.observe(self._start - 1, np.array(states))
        sequence.keep([self._start + own.row for own in path if own.row is not None])

    def _child(self, parent: Candidate, token: int) -> Candidate:
        if token not in parent.children:
            parent.children[token] = Candidate((*parent.path, token), parent)
            self._candidates.append(parent.children[token])
        return parent.children[token]

    def _masses(self, weight: Callable[[Candidate], float]) -> dict[Path, float]:
        """What a candidate's children do not account for belongs to every prefix of its own translation."""
        masses = defaultdict[Path, float](float, {(): 1.0})
        for candidate in self._candidates:
            left = weight(candidate) - sum(map(weight, candidate.children.values()))
            for length in range(1, len(candidate.translated) + 1):
                masses[candidate.translated[:length]] += left
        return masses

    def _guessed_after(self, candidate: Candidate) -> list[Candidate]:
        states: list[Floats] = []
        ancestor = candidate.parent
        while ancestor and ancestor.hidden_state is not None:
            states.insert(0, ancestor.hidden_state)
            ancestor = ancestor.parent
        max_depth = min(_GUESSED_ROWS, self._request.max_depth)
        root, *guessed = self._sequence.guess(
            candidate.path, np.array(states) if states else None, self._budget, max_depth
        )
        candidates = {root: candidate}
        for node in guessed[:_GUESSED_ROWS]:
            assert node.parent is not None
            candidates[node] = self._child(candidates[node.parent], node.token)
        return list(candidates.values())[1:]

    def _judge_guess(self, candidate: Candidate) -> None:
        favoured = []
        while candidate.row is not None and candidate.children:
            candidate = max(candidate.children.values(), key=lambda child: child.probability)
            favoured.append(candidate.path[-1])
        if favoured:
            self._sequence.judge_guess(favoured)

    def _expand(self, parent: Candidate, sample: SampledToken) -> None:
        logprobs = dict(sample.top)
        if sample.scored is not None:
            logprobs[self._last.path[0]] = sample.scored
        odds = {token: math.exp(SHARPNESS * logprob) for token, logprob in logprobs.items()}
        # At the settled text's end, what cannot come next makes the rest likelier. So there, nothing is negligible.
        at_the_end = not parent.translated
        least = 0 if at_the_end else NEGLIGIBLE * sum(odds.values()) / parent.probability
        translations = {token: self._translate((*parent.path, token)) for token, odd in odds.items() if odd > least}
        possible = {token: own for token, own in translations.items() if own is not None}
        total = sum(odds[token] for token in possible) if at_the_end else sum(odds.values())
        named = 1.0 if parent is self._root else sum(map(math.exp, logprobs.values())) ** _DOUBT
        shares = {token: named * odds[token] / total for token in possible}

        noisy = {token: share * self._noise(parent, possible[token]) for token, share in shares.items()}
        noisy_total = sum(noisy.values()) + max(0.0, 1 - sum(shares.values()))
        for token, translated in possible.items():
            child = self._child(parent, token)
            child.translated = translated
            child.probability = parent.probability * shares[token]
            child.priority = parent.priority * noisy[token] / noisy_total

    def _translate(self, path: Path) -> Path | None:
        """None if the large model cannot go on like that."""
        if path == self._last.path:
            return ()
        text = self._before.text_of(path)
        if path[-1] in self._sequence.model.tokenizer.control_tokens or not text.startswith(self._known):
            return None
        translated = self._settled.tokens_of(text[len(self._known) :].rstrip(HALF_A_CHARACTER))
        return None if translated and not self._request.constraint.allows(translated[0]) else translated

    def _noise(self, parent: Candidate, translated: Path) -> float:
        if not translated or translated == parent.translated:
            return 1.0
        state = self._request.state
        return noise_factor(state.params.sampling, len(state.tokens) + len(translated) - 1, translated[-1])
