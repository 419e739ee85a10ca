"""The large model's answers and first choices, restated in the draft model's tokens."""

import bisect
import functools
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmask.constraints.grammar import Vocabulary
from unmask.storage import Floats
from unmask.training.corpus import WrittenAnswer

# Answers are mostly sampled cold, so a draft should favour the first choice more than the model itself does.
_COLDNESS = 2.0


class Example(NamedTuple):
    tokens: NDArray[np.int32]  # the prompt, then all of the answer that something follows
    likeliest: NDArray[np.int32]  # [predictions, k], for as many of the last rows
    probabilities: Floats


class Translator:
    def __init__(self, large: Vocabulary, small: Vocabulary) -> None:
        self._large = large
        self._small = small
        self._end = min(small.tokenizer.end_tokens, default=0)
        self._first_token = functools.lru_cache(1 << 16)(self._first_token_of)

    def example(self, answer: WrittenAnswer) -> Example:
        written = answer.tokens[answer.prompt_length :].tolist()
        pieces = [self._spelling(token) for token in written]
        starts = list(itertools.accumulate(map(len, pieces), initial=0))
        text = b"".join(pieces)
        ended = written[-1] in self._large.tokenizer.end_tokens
        tokens = self._small.tokenizer.encode_text(text.decode(errors="ignore")) + [self._end] * ended

        likeliest = np.zeros((len(tokens), answer.likeliest.shape[1] + 1), np.int32)
        probabilities = np.zeros(likeliest.shape, np.float32)
        at = 0  # in bytes
        for row, token in enumerate(tokens):
            place = min(bisect.bisect_right(starts, at), len(written)) - 1
            begun = text[starts[place] : at]  # of the large model's token, by the small one's earlier tokens
            odds = defaultdict(float, {token: 1e-9})
            for choice, probability in zip(answer.likeliest[place].tolist(), answer.probabilities[place], strict=True):
                if (own := token if choice == written[place] else self._next_token(choice, begun)) is not None:
                    odds[own] += float(probability) ** _COLDNESS
            likeliest[row, : len(odds)] = list(odds)
            probabilities[row, : len(odds)] = np.divide(list(odds.values()), sum(odds.values()))
            at += len(self._small.bytes_of(token))
        return Example(np.array([*self._prompt(answer), *tokens[:-1]], np.int32), likeliest, probabilities)

    def _prompt(self, answer: WrittenAnswer) -> list[int]:
        if answer.draft_prompt is not None:
            return answer.draft_prompt.tolist()
        prompt = answer.tokens[: answer.prompt_length].tolist()
        return self._small.tokenizer.encode(self._large.tokenizer.decode(prompt, controls=True))

    def _spelling(self, token: int) -> bytes:
        tokenizer = self._large.tokenizer
        is_silent = token in tokenizer.control_tokens or token in tokenizer.end_tokens
        return b"" if is_silent else self._large.bytes_of(token)

    def _next_token(self, choice: int, begun: bytes) -> int | None:
        """How the small model would go on with another of the large one's tokens, if that begins the same."""
        if choice in self._large.tokenizer.end_tokens:
            return None if begun else self._end
        spelling = self._spelling(choice)
        return self._first_token(spelling[len(begun) :]) if spelling.startswith(begun) else None

    def _first_token_of(self, text: bytes) -> int | None:
        return next(iter(self._small.tokenizer.encode_text(text.decode(errors="ignore"))), None)
