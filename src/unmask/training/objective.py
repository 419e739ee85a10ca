"""What a run is for. The run writes text, steps and resumes; its objective says what is learnt, and how it is kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmask.decoding.speculative.drafter import Drafter
from unmask.frontend.runtime import Runtime
from unmask.model import Model
from unmask.reply import Reply
from unmask.text.loops import loops
from unmask.training.corpus import Corpus

Leg = dict[str, Any]  # the record of one run
Figures = dict[str, Tensor]  # a batch's "loss", and whatever else is worth watching

JUDGED_TOKENS = 256


class Learner(ABC):
    weights: Mapping[str, Tensor]  # all that a checkpoint must hold
    peak_rate = 1.0  # relative to the optimiser's
    warm_up_steps = 30

    @abstractmethod
    def figures(self, batch: int) -> Figures:
        """Its number alone decides a batch, so it is the same after a restart, whichever process takes it."""

    @abstractmethod
    def save(self, path: Path, legs: list[Leg]) -> None: ...


class Objective(ABC):
    file_name: str
    recipe: str  # as JSON
    legs: list[Leg]  # of the weights that it starts from
    writing_share: float  # of the time budget
    answer_tokens: int  # at most
    hidden_layers: tuple[int, ...] = ()  # the layers whose states are stored with the text

    @abstractmethod
    def learner(self, corpus: Corpus, device: torch.device, brief: bool) -> Learner:
        """The same text must give the same learner, in every process and after a restart."""

    @abstractmethod
    def judge(self, path: Path, prompts: Iterable[list[int]]) -> Leg:
        """What the saved weights achieve in real, greedy decoding."""


def compare_drafters(runtime: Runtime, prompts: Iterable[list[int]], new: Drafter, old: Drafter, old_name: str) -> Leg:
    """Tokens per pass with each, over greedy answers that do not loop."""
    model = Model(runtime)

    def answer(prompt: list[int]) -> Reply:
        return model.complete(prompt, max_tokens=JUDGED_TOKENS, temperature=0, cache_prompt=False)

    runtime.engine.drafter = new
    answered = [(prompt, answer(prompt)) for prompt in prompts]
    kept = [(prompt, reply) for prompt, reply in answered if not loops(reply.text)]
    runtime.engine.drafter = old
    return {
        "held_out_answers": len(kept),
        "tokens_per_pass": tokens_per_pass([reply for _, reply in kept]),
        old_name: tokens_per_pass([answer(prompt) for prompt, _ in kept]),
    }


def tokens_per_pass(replies: Sequence[Reply]) -> float | None:
    """Without each answer's first token, which the prompt's pass gives."""
    tokens = sum(len(reply.token_ids) - 1 for reply in replies)
    passes = sum(reply.timings.forward_passes for reply in replies)
    return round(tokens / passes, 2) if passes else None
