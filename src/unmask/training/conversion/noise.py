"""Turns answers into the rows of a training pass: a clean text, noisy blocks that share it, and texts with gaps.

Predictions stay shifted, as the parent's are: a row is asked for the token at the place after its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmask.storage import Floats
from unmask.training.corpus import Corpus, WrittenAnswer

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

_ROWS_PER_TOKEN = 2.5  # of noisy blocks, for each token of the answer
_SHORTENED = 0.7  # of the batches have blocks of half the length: the first few masks teach the most
_PAIRED = 1 / 5  # of the blocks. The others are as decoding meets them: known on the left, and little beyond
_KNOWN_BEYOND = 0.1
_WRONG = 0.1  # of the places that are not masked
_GAPPED = 0.4  # of the batches have a text with gaps
_GAPPED_ROWS = 160
_COMMON = 400  # tokens that are no clue to anything


class Targets(NamedTuple):
    """One for each row."""

    truth: Integers
    likeliest: Integers  # [rows, k]: the parent's first choices, after the true text
    probabilities: Floats
    own_share: Floats  # of the target that is the true token. The rest is the parent's distribution
    worth: Floats
    depth: Integers  # how many masks stand in a row just before the place that is predicted


class Rows(NamedTuple):
    tokens: Integers
    positions: Integers
    targets: Targets


@dataclass(frozen=True)
class Sheet:
    """The rows are `clean` causal ones, then a block for each of `anchors`, then the `gapped` texts."""

    rows: Rows
    clean: int
    block: int
    anchors: Integers
    gapped: list[int]  # their lengths


class Noise:
    def __init__(self, corpus: Corpus, common: NDArray[np.int32], block: int, mask: int, opening: int) -> None:
        """`common` ranks the tokens, commonest first."""
        self._corpus = corpus
        self._common = common[: min(_COMMON, len(common) // 10)]
        self._block = block
        self._mask = mask
        self._opening = opening

    def sheet(self, random: np.random.Generator) -> Sheet:
        answer, other = (self._corpus[int(index)] for index in random.integers(len(self._corpus), size=2))
        places = np.arange(len(answer.tokens) - 1)
        clean = Rows(answer.tokens[:-1].astype(np.int64), places, _taught(answer, places + 1))
        block = max(min(4, self._block), self._block // 2) if random.random() < _SHORTENED else self._block
        anchors, blocks = self._blocks(answer, block, random)
        excerpts = _excerpts(other, answer, random) if random.random() < _GAPPED else ()
        gapped = [self._gapped(text, answer, random) for text in excerpts]

        tokens, positions, targets = zip(clean, blocks, *gapped, strict=True)
        joined = Targets(*(np.concatenate(column) for column in zip(*targets, strict=True)))
        rows = Rows(np.concatenate(tokens), np.concatenate(positions), joined)
        return Sheet(rows, len(places), block, anchors, [len(text.tokens) for text in gapped])

    def _blocks(self, answer: WrittenAnswer, block: int, random: np.random.Generator) -> tuple[Integers, Rows]:
        length = len(answer.tokens)
        count = max(3, round(_ROWS_PER_TOKEN * len(answer.likeliest) / block))
        pairs = max(1, round(_PAIRED * count / 2))
        anchors = random.integers(answer.prompt_length, length - 1, count)
        known = random.triangular(0, 0, block, (count, 1)).astype(int)
        masked = (np.arange(block) >= known) & (random.random((count, block)) > _KNOWN_BEYOND)
        # Complementary masks: the second of a pair hides exactly what the first shows.
        masked[:pairs] = random.random((pairs, block)) < random.random((pairs, 1))
        masked[pairs : 2 * pairs] = ~masked[:pairs]
        anchors[pairs : 2 * pairs] = anchors[:pairs]

        places = anchors[:, None] + np.arange(block)
        masked |= places >= length
        truth = answer.tokens[np.minimum(places, length - 1)]
        # What goes wrong in parallel decoding is mostly a token that belongs a little to the left or right.
        near = places + random.choice([-2, -1, 1, 2], places.shape)
        strays = np.where(random.random(places.shape) < 0.7, near, random.integers(length, size=places.shape))
        shown = np.where(random.random(places.shape) < _WRONG, answer.tokens[strays.clip(0, length - 1)], truth)
        shown = np.where(masked, self._mask, shown)

        needed = np.pad((shown != truth)[:, 1:], ((0, 0), (0, 1)), constant_values=True)
        depth = _depths(masked)
        # With the true text on its left and only masks on its right, a row knows just what the parent knew.
        as_parent = ((shown == truth).cumprod(axis=1) > 0) & (
            (~masked).cumsum(axis=1) == (~masked).sum(axis=1, keepdims=True)
        )
        worth = np.where(needed, 0.7 ** np.maximum(depth - 1, 0), 0.3)
        taught = _taught(answer, places.ravel() + 1)
        targets = taught._replace(
            own_share=0.5 * (needed & ~as_parent).ravel().astype(np.float32),
            worth=taught.worth * worth.ravel().astype(np.float32),
            depth=depth.ravel(),
        )
        return anchors, Rows(shown.ravel().astype(np.int64), places.ravel(), targets)

    def _gapped(self, text: NDArray[np.int32], like: WrittenAnswer, random: np.random.Generator) -> Rows:
        """Random gaps, and rare tokens that are hidden everywhere but at their last mention."""
        masked = np.zeros(len(text), bool)
        for start in random.integers(len(text), size=1 + int(len(text) * random.uniform(0.01, 0.08))):
            masked[start : start + random.geometric(0.5)] = True
        tokens, counts = np.unique(text, return_counts=True)
        clued = np.zeros(len(text), bool)
        for token in np.setdiff1d(tokens[counts > 1], self._common):
            if random.random() < 0.5:
                *earlier, last = np.flatnonzero(text == token)
                clued[earlier] = True
                masked[last] = False
        masked |= clued

        rows = len(text) + 1
        unknown = np.zeros((rows, like.likeliest.shape[1]), np.float32)
        worth = np.append(1.5 * masked + clued, 0).astype(np.float32)
        depth = _depths(np.append(False, masked))
        targets = Targets(np.append(text, 0), unknown.astype(np.int64), unknown, np.ones_like(worth), worth, depth)
        return Rows(np.append(self._opening, np.where(masked, self._mask, text)), np.arange(rows), targets)


def _taught(answer: WrittenAnswer, places: Integers) -> Targets:
    """What the parent predicted for these places. Those outside the answer are worth nothing."""
    within = places.clip(answer.prompt_length, len(answer.tokens) - 1)
    offsets = within - answer.prompt_length
    worth = (within == places).astype(np.float32)
    likeliest = answer.likeliest[offsets].astype(np.int64)
    probabilities = answer.probabilities[offsets]
    return Targets(answer.tokens[within].astype(np.int64), likeliest, probabilities, 0 * worth, worth, 0 * places)


def _excerpts(answer: WrittenAnswer, other: WrittenAnswer, random: np.random.Generator) -> Iterator[NDArray[np.int32]]:
    """One long piece of a prompt and its answer, or several short ones. The template's opening is left out."""
    shared = min(answer.prompt_length, other.prompt_length) - 1
    text = answer.tokens[int((answer.tokens[:shared] == other.tokens[:shared]).cumprod().sum()) :]
    if random.random() < 0.7:
        yield text[:_GAPPED_ROWS]
        return
    for length in random.integers(6, _GAPPED_ROWS // 3, 5):
        start = random.integers(max(1, len(text) - length))
        yield text[start : start + length]


def _depths(masked: Flags) -> Integers:
    """The length of the run of masks that ends at each place, along the last axis."""
    places = np.arange(masked.shape[-1])
    return places - np.maximum.accumulate(np.where(masked, -1, places), axis=-1)
