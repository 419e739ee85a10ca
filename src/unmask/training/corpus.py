"""A run's training text on disk: the model's answers, with what it predicted and what it was thinking."""

import bisect
import uuid
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmask.errors import UnmaskError
from unmask.storage import Floats, TensorFile, write_tensors

FORMAT_VERSION = "1"
_FORMAT = "unmask-training-text"
SHARDS = f"{'[0-9]' * 8}-{'[0-9a-f]' * 8}.safetensors"  # the pattern of their names
SHORTLIST = 4096
# An answer's arrays, and the format's names for them.
_STORED = {
    "tokens": "tokens",
    "likeliest": "likeliest",
    "probabilities": "chances",
    "states": "states",
    "draft_prompt": "draft_prompt",
}


@dataclass(frozen=True)
class WrittenAnswer:
    prompt_length: int
    tokens: NDArray[np.int32]  # the prompt, then the answer
    likeliest: NDArray[np.int32]  # [answer tokens, k]: the model's first choices at each
    probabilities: Floats  # and their probabilities
    states: NDArray[np.float16] | None = None  # [tokens - 1, hidden_layers, hidden], each scaled to a mean square of 1
    draft_prompt: NDArray[np.int32] | None = None  # in a draft model's template and tokens


class _Entry(NamedTuple):
    checksum: int
    shard: TensorFile
    place: int
    prompt_length: int


class Corpus:
    """A folder of shards. Each is written whole, so a killed run loses only the answers in progress.

    Answers are ordered by their content, so it does not matter which process wrote them, or when.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._answers: list[_Entry] = []
        self.answer_tokens = 0
        self.prompts_used = 0
        self.bytes = 0
        self.seconds = 0.0
        for path in sorted(folder.glob(SHARDS)):
            self._add(path)

    def __len__(self) -> int:
        return len(self._answers)

    def __getitem__(self, index: int) -> WrittenAnswer:
        _, shard, place, prompt_length = self._answers[index]
        names = {field: f"{place}.{stored}" for field, stored in _STORED.items()}
        arrays = {field: shard.read(name) for field, name in names.items() if name in shard}
        return WrittenAnswer(prompt_length, **arrays)

    def answer_length(self, index: int) -> int:
        _, shard, place, _ = self._answers[index]
        return shard.shape(f"{place}.likeliest")[0]

    def shortlist(self, also: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
        """The tokens that the model gave the most probability in all. Those in `also` get a head start."""
        weights: Counter[int] = Counter()
        if also is not None:  # by Zipf's law, as if they came from a million tokens of text
            weights.update({token: 100_000 // rank for rank, token in enumerate(also.tolist(), 1)})
        for _, shard, place, _ in self._answers:
            tokens, places = np.unique(shard.read(f"{place}.likeliest"), return_inverse=True)
            totals = np.bincount(places.ravel(), shard.read(f"{place}.chances").ravel())
            weights.update(dict(zip(tokens.tolist(), totals.tolist(), strict=True)))
        return np.array([token for token, _ in weights.most_common(SHORTLIST)], np.int32)

    def append(self, answers: Sequence[WrittenAnswer], prompts_used: int, seconds: float) -> None:
        """`prompts_used` is the run's total so far, and `seconds` the time that these answers took."""
        path = self._folder / f"{prompts_used:08}-{uuid.uuid4().hex[:8]}.safetensors"
        tensors = [
            (f"{place}.{stored}", array)
            for place, answer in enumerate(answers)
            for field, stored in _STORED.items()
            if (array := getattr(answer, field)) is not None
        ]
        progress = {"answers": str(len(answers)), "prompts_used": str(prompts_used), "seconds": str(seconds)}
        write_tensors(path, tensors, {"format": _FORMAT, "version": FORMAT_VERSION, **progress})
        self._add(path)

    def _add(self, path: Path) -> None:
        shard = TensorFile(path, "delete it, and the run goes on without its answers")
        if (shard.metadata.get("format"), shard.metadata.get("version")) != (_FORMAT, FORMAT_VERSION):
            raise UnmaskError(f"{path} is not training text that this version of unmask can read; upgrade unmask.")
        for place in range(int(shard.metadata["answers"])):
            tokens = shard.read(f"{place}.tokens")
            answer_length = shard.shape(f"{place}.likeliest")[0]
            entry = _Entry(zlib.crc32(tokens.data), shard, place, len(tokens) - answer_length)
            bisect.insort(self._answers, entry, key=lambda entry: entry.checksum)
            self.answer_tokens += answer_length
        self.prompts_used = max(self.prompts_used, int(shard.metadata["prompts_used"]))
        self.seconds += float(shard.metadata["seconds"])
        self.bytes += path.stat().st_size
