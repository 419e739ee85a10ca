"""A run's training text on disk: the model's answers, with what it predicted and what it was thinking."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unmask.errors import UnmaskError
from unmask.storage import Floats, TensorFile, write_tensors

FORMAT_VERSION = "1"
_FORMAT = "unmask-training-text"
_SHORTLIST = 4096


@dataclass(frozen=True)
class Answer:
    prompt_length: int
    tokens: NDArray[np.int32]  # the prompt, then the answer
    likeliest: NDArray[np.int32]  # [answer tokens, k]: the model's first choices at each
    chances: Floats  # and their probabilities
    states: NDArray[np.float16]  # [tokens - 1, taps, hidden], each scaled to a mean square of 1


class Corpus:
    """A folder of shards. Each is written whole, so a killed run loses only the answers in progress."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._answers: list[tuple[TensorFile, int, int]] = []  # shard, place in it, prompt length
        self._shards = 0
        self.answer_tokens = self.prompts_used = self.bytes = 0
        self.seconds = 0.0
        for path in sorted(folder.glob("*.safetensors")):
            self._add(path)

    def __len__(self) -> int:
        return len(self._answers)

    def __getitem__(self, index: int) -> Answer:
        shard, place, prompt_length = self._answers[index]
        arrays = (shard.read(f"{place}.{field}") for field in ("tokens", "likeliest", "chances", "states"))
        return Answer(prompt_length, *arrays)

    def answer_length(self, index: int) -> int:
        shard, place, _ = self._answers[index]
        return shard.shape(f"{place}.likeliest")[0]

    def shortlist(self, also: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
        """The tokens that the model gave the most probability in all. Those in `also` get a head start."""
        weights: Counter[int] = Counter()
        if also is not None:  # by Zipf's law, as if they came from a million tokens of text
            weights.update({token: 100_000 // rank for rank, token in enumerate(also.tolist(), 1)})
        for shard, place, _ in self._answers:
            tokens, places = np.unique(shard.read(f"{place}.likeliest"), return_inverse=True)
            totals = np.bincount(places.ravel(), shard.read(f"{place}.chances").ravel())
            weights.update(dict(zip(tokens.tolist(), totals.tolist(), strict=True)))
        return np.array([token for token, _ in weights.most_common(_SHORTLIST)], np.int32)

    def append(self, answers: Sequence[Answer], prompts_used: int, seconds: float) -> None:
        """`prompts_used` is the run's total so far, and `seconds` the time that these answers took."""
        path = self._folder / f"{self._shards:06}.safetensors"
        tensors = [
            (f"{place}.{field}", value)
            for place, answer in enumerate(answers)
            for field, value in vars(answer).items()
            if field != "prompt_length"
        ]
        progress = {"answers": str(len(answers)), "prompts_used": str(prompts_used), "seconds": str(seconds)}
        write_tensors(path, tensors, {"format": _FORMAT, "version": FORMAT_VERSION, **progress})
        self._add(path)

    def _add(self, path: Path) -> None:
        shard = TensorFile(path, "delete the run's folder and start again")
        if (shard.metadata.get("format"), shard.metadata.get("version")) != (_FORMAT, FORMAT_VERSION):
            raise UnmaskError(f"{path} is not training text that this version of unmask can read; upgrade unmask.")
        for place in range(int(shard.metadata["answers"])):
            answer_length = shard.shape(f"{place}.likeliest")[0]
            self._answers.append((shard, place, shard.shape(f"{place}.tokens")[0] - answer_length))
            self.answer_tokens += answer_length
        self._shards += 1
        self.prompts_used = int(shard.metadata["prompts_used"])
        self.seconds += float(shard.metadata["seconds"])
        self.bytes += path.stat().st_size
