"""Starts and judges a converted model."""

from collections.abc import Iterable
from pathlib import Path

import torch

from unmask.frontend.runtime import Runtime
from unmask.loading.changes import Changes
from unmask.loading.converted import FILE_NAME, ConversionRecipe
from unmask.model import load
from unmask.text.loops import loops
from unmask.training.conversion.network import DiffusionStudent
from unmask.training.corpus import Corpus
from unmask.training.objective import JUDGED_TOKENS, Learner, Leg, Objective, tokens_per_pass


class Conversion(Objective):
    file_name = FILE_NAME
    writing_share = 0.1
    answer_tokens = 128  # many short answers teach more than a few long ones, and their rows cost less

    def __init__(self, runtime: Runtime, start: Changes[ConversionRecipe]) -> None:
        self._runtime = runtime
        self._start = start
        self._device = torch.device("cpu")
        self.recipe = start.recipe.to_json()
        self.legs = start.legs

    def learner(self, corpus: Corpus, device: torch.device, brief: bool) -> Learner:
        self._device = device
        return DiffusionStudent(self._start, self._runtime.checkpoint, corpus, device)

    def judge(self, path: Path, prompts: Iterable[list[int]]) -> Leg:
        """On the torch backend, which leaves no packed copy of the candidate behind."""
        options = {"device": str(self._device), "threads": self._runtime.options.threads}
        with load(path.parent, backend="torch", context=self._runtime.context, **options) as model:
            replies = [model.complete(prompt, max_tokens=JUDGED_TOKENS, temperature=0) for prompt in prompts]
        kept = [reply for reply in replies if not loops(reply.text)]
        return {"held_out_answers": len(kept), "tokens_per_pass": tokens_per_pass(kept)}
