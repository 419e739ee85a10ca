"""Starts, teaches and judges a tuned draft model."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unmask.backends.native.packed_cache import files_at
from unmask.backends.torch import layers
from unmask.constraints.grammar import Vocabulary
from unmask.decoding.speculative.choose import DraftFiles, open_drafter
from unmask.decoding.speculative.draft_model.search import SHARPNESS
from unmask.errors import UnmaskError
from unmask.frontend.runtime import Runtime
from unmask.loading.changes import Changes
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tokenizer import Tokenizer
from unmask.loading.tuned import FILE_NAME, TunedDraft, TuningRecipe
from unmask.training.corpus import SHORTLIST, Corpus
from unmask.training.draft_model.examples import Example, Translator
from unmask.training.objective import Figures, Learner, Leg, Objective, compare_drafters
from unmask.training.student import Student

_ANSWERS_AT_ONCE = 3


class Tuning(Objective):
    file_name = FILE_NAME
    writing_share = 0.65  # leaves a CPU one or two laps over the text
    answer_tokens = 256

    def __init__(self, runtime: Runtime, parent: Checkpoint, start: Changes[TuningRecipe]) -> None:
        self._runtime = runtime
        self._parent = parent
        self._start = start
        self.recipe = start.recipe.to_json() + parent.fingerprint
        self.legs = start.legs

    def learner(self, corpus: Corpus, device: torch.device, brief: bool) -> Learner:
        small = Vocabulary(Tokenizer(self._parent), self._parent.architecture.vocabulary)
        translator = Translator(self._runtime.vocabulary, small)
        translated = (translator.example(corpus[index]) for index in range(len(corpus)))
        examples = [example for example in translated if len(example.likeliest)]
        if not examples:
            raise UnmaskError("No answer held any text; give the model other prompts.")
        return DraftStudent(self._start, self._parent, examples, device)

    def judge(self, path: Path, prompts: Iterable[list[int]]) -> Leg:
        runtime = self._runtime
        tuned = TunedDraft(path, runtime.checkpoint)
        drafter = open_drafter(DraftFiles(tuned), runtime.checkpoint, runtime.backend, runtime.tokenizer)
        leg = compare_drafters(runtime, prompts, drafter, runtime.engine.drafter, "untuned")
        for packed in files_at(tuned.place):  # the candidate is about to go
            packed.unlink()
        return leg


class DraftStudent(Student):
    def __init__(
        self, start: Changes[TuningRecipe], parent: Checkpoint, examples: list[Example], device: torch.device
    ) -> None:
        self._examples = examples
        mentioned = np.concatenate([example.likeliest.ravel() for example in examples])
        shortlist = np.argsort(-np.bincount(mentioned), kind="stable")[:SHORTLIST]
        super().__init__(start, parent, (example.tokens for example in examples), shortlist, device)

    def figures(self, batch: int) -> Figures:
        examples = [self._drawn(_ANSWERS_AT_ONCE * batch + offset) for offset in range(_ANSWERS_AT_ONCE)]
        likeliest = self._tensor(np.concatenate([example.likeliest for example in examples])).long()
        taught = self._tensor(np.concatenate([example.probabilities for example in examples]))
        random = np.random.default_rng([len(self._start.legs), batch])
        # Sharpened as the search will sharpen it, which is also where the parent starts out best calibrated.
        logprobs, column_of = self._logprobs(SHARPNESS * self.states(examples), likeliest, random)

        columns = column_of[likeliest]
        first_choices = columns.gather(1, taught.argmax(dim=1, keepdim=True))[:, 0]
        return {
            "loss": -(taught * logprobs.gather(1, columns)).sum(dim=1).mean(),
            "same first choice": (logprobs.argmax(dim=1) == first_choices).float().mean(),
        }

    def states(self, examples: list[Example]) -> Tensor:
        """What the head reads, for the rows that predict an answer."""
        weights = self._changed()
        texts = self._read_causally(weights, [example.tokens for example in examples])
        answers = [rows[-len(example.likeliest) :] for rows, example in zip(texts, examples, strict=True)]
        return layers.norm(weights, "norm", torch.cat(answers), self._shape.eps)

    def _drawn(self, number: int) -> Example:
        """None is drawn twice before all are."""
        lap, place = divmod(number, len(self._examples))
        return self._examples[np.random.default_rng(lap).permutation(len(self._examples))[place]]
