"""Cuts answers into training blocks, each exactly as the drafter would meet it."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from unmask.decoding.speculative.lookup import Lookup
from unmask.loading.denoiser import GUESSES, LENGTH_CLASS
from unmask.training.corpus import Corpus, WrittenAnswer

# A lap over the text opens a block at every fourth place, and starts this far on. Denser blocks would share more of
# their context's cost, but be more alike.
_LAPS = (0, 2, 1, 3)


@dataclass
class Batch:
    """Blocks open at an anchor, a settled token. Slot j holds the j-th token after it and predicts the next."""

    sizes: list[tuple[int, int]]  # each answer's count of context positions and of blocks
    states: Tensor  # [context, hidden_layers, hidden]
    following: Tensor  # [context]: the token after each position
    positions: Tensor  # [context]
    anchors: Tensor  # [blocks]: the anchor's position
    newest: Tensor  # [blocks]: the row of context that precedes the anchor
    noisy: Tensor  # [blocks, slots]: what the block starts from; -1 is a mask
    match: Tensor  # [blocks]: the length class of the match that suggested it
    tokens: Tensor  # [blocks, slots]: what each slot really holds
    guesses: Tensor  # [blocks, slots, GUESSES]; -1 where there are fewer
    guess_lengths: Tensor
    guess_probabilities: Tensor
    likeliest: Tensor  # [blocks, slots, k]: the model's choices for the next token
    probabilities: Tensor
    valid: Tensor  # [blocks, slots]: false past the answer's end


class Examples:
    def __init__(self, corpus: Corpus, block: int, device: torch.device) -> None:
        self._corpus = corpus
        self._block = block
        self._device = device
        self._lookups = functools.cache(self._look_up)
        self._visits = _visits(corpus)
        self._visit_ends = list(itertools.accumulate(len(offsets) for _, offsets in self._visits))

    def batch(self, number: int, blocks: int) -> Batch:
        """No block comes twice until all have come: text is dear, and random draws would miss much of it."""
        chosen: list[tuple[int, Sequence[int]]] = []
        at = number * blocks
        end = (number + 1) * blocks
        while at < end:
            place = at % self._visit_ends[-1]
            visit = bisect.bisect(self._visit_ends, place)
            index, offsets = self._visits[visit]
            offsets = offsets[place - self._visit_ends[visit] :][: end - at]
            chosen.append((index, offsets))
            at += len(offsets)
        return self.batch_of(chosen)

    def batch_of(self, chosen: Sequence[tuple[int, Sequence[int]]]) -> Batch:
        """Blocks of the given answers, at the given ascending offsets into each."""
        parts = []
        sizes: list[tuple[int, int]] = []
        for index, offsets in chosen:
            part = self._blocks(self._corpus[index], self._lookups(index), np.array(offsets))
            part["newest"] += sum(context for context, _ in sizes)
            parts.append(part)
            sizes.append((len(part["states"]), len(offsets)))
        joined = {f.name: np.concatenate([part[f.name] for part in parts]) for f in fields(Batch) if f.name != "sizes"}
        tensors = {name: torch.from_numpy(array).to(self._device) for name, array in joined.items()}
        return Batch(sizes, **{name: t.long() if t.dtype == torch.int32 else t for name, t in tensors.items()})

    def _blocks(
        self, answer: WrittenAnswer, lookups: dict[str, np.ndarray], offsets: np.ndarray
    ) -> dict[str, np.ndarray]:
        assert answer.states is not None
        anchors = answer.prompt_length + offsets
        context = int(anchors[-1])
        slots = offsets[:, None] + np.arange(self._block)
        valid = slots < len(answer.likeliest) - 1
        slots = np.where(valid, slots, 0)
        return {
            "states": answer.states[:context],
            "following": answer.tokens[1 : context + 1],
            "positions": np.arange(context),
            "anchors": anchors,
            "newest": anchors - 1,
            "tokens": answer.tokens[answer.prompt_length + slots],
            "likeliest": answer.likeliest[slots + 1],
            "probabilities": answer.probabilities[slots + 1],
            "valid": valid,
            **{name: lookups[name][offsets] for name in ("noisy", "match")},
            **{name: lookups[name][slots] for name in ("guesses", "guess_lengths", "guess_probabilities")},
        }

    def _look_up(self, index: int) -> dict[str, np.ndarray]:
        """What the context suggests after each token of an answer."""
        answer = self._corpus[index]
        tokens = answer.tokens.tolist()
        length = len(answer.likeliest)
        noisy = np.full((length, self._block), -1, np.int32)
        match = np.zeros(length, np.int32)
        guesses = np.full((length, GUESSES), -1, np.int32)
        lengths = np.zeros((length, GUESSES), np.int32)
        probabilities = np.zeros((length, GUESSES), np.float32)
        lookup = Lookup(tokens)
        for offset in range(length):
            lookup.advance(answer.prompt_length + offset + 1)
            suggested, matched = lookup.continuation(self._block - 1)
            noisy[offset, : 1 + len(suggested)] = [tokens[answer.prompt_length + offset], *suggested]
            match[offset] = LENGTH_CLASS[matched]
            for rank, guess in enumerate(lookup.guesses(lookup.matches)):
                guesses[offset, rank] = guess.token
                probabilities[offset, rank] = guess.probability
                lengths[offset, rank] = LENGTH_CLASS[guess.length]
        return {
            "noisy": noisy,
            "match": match,
            "guesses": guesses,
            "guess_lengths": lengths,
            "guess_probabilities": probabilities,
        }


def _visits(corpus: Corpus) -> list[tuple[int, range]]:
    """Each lap's answers in a shuffled order, with the offsets of their anchors."""
    random = np.random.default_rng(0)
    stride = len(_LAPS)
    return [
        (index, range((index + shift) % stride, corpus.answer_length(index) - 1, stride))
        for shift in _LAPS
        for index in random.permutation(len(corpus)).tolist()
    ]
