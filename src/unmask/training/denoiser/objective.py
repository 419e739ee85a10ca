"""Starts, keeps and judges a denoiser."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import torch

from unmask.decoding.speculative.drafter import Drafter
from unmask.families.architecture import Architecture
from unmask.frontend.runtime import Runtime
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import FILE_NAME, DenoiserRecipe, DenoiserWeights
from unmask.training.corpus import Corpus
from unmask.training.denoiser.examples import Examples
from unmask.training.denoiser.network import Network, untrained
from unmask.training.objective import Figures, Learner, Leg, Objective, compare_drafters


class Drafting(Objective):
    file_name = FILE_NAME
    writing_share = 0.65  # leaves a CPU about two laps over the text; by the third, much of the gain is memorised
    answer_tokens = 256

    def __init__(self, runtime: Runtime, start: DenoiserWeights | None) -> None:
        self._runtime = runtime
        self._start = start
        self._recipe = start.recipe if start else _default_recipe(runtime.checkpoint.architecture)
        self.recipe = self._recipe.to_json()
        self.hidden_layers = self._recipe.hidden_layers
        self.legs = start.legs if start else []

    def learner(self, corpus: Corpus, device: torch.device, brief: bool) -> Learner:
        checkpoint = self._runtime.checkpoint
        if self._start:
            start = dataclasses.replace(self._start, shortlist=corpus.shortlist(also=self._start.shortlist))
        else:
            sample = [corpus[index] for index in range(min(len(corpus), 64))]
            start = untrained(self._recipe, checkpoint, sample, corpus.shortlist())
        # A short run needs its steps more than it needs them to be steady.
        cpu_blocks = 128 if brief else 512
        return DenoiserLearner(start, checkpoint, corpus, device, cpu_blocks if device.type == "cpu" else 2048)

    def judge(self, path: Path, prompts: Iterable[list[int]]) -> Leg:
        """Tokens per pass with the saved int8 weights, and without."""
        self._runtime.use_denoiser(path)
        return compare_drafters(self._runtime, prompts, self._runtime.engine.drafter, Drafter(), "context_alone")


class DenoiserLearner(Learner):
    def __init__(
        self, start: DenoiserWeights, checkpoint: Checkpoint, corpus: Corpus, device: torch.device, blocks: int
    ) -> None:
        self._start = start
        self._checkpoint = checkpoint
        self._network = Network(start, checkpoint, device)
        self._examples = Examples(corpus, start.recipe.block, device)
        self._blocks = blocks
        self.weights = self._network.weights
        if start.legs:  # the earlier text is gone, and full steps would undo what it taught
            self.peak_rate = 0.3

    def figures(self, batch: int) -> Figures:
        loss, run = self._network.loss(self._examples.batch(batch, self._blocks))
        return {"loss": loss, "right per block": run}

    def save(self, path: Path, legs: list[Leg]) -> None:
        tensors = {name: tensor.detach().cpu().numpy() for name, tensor in self.weights.items()}
        dataclasses.replace(self._start, tensors=tensors, legs=legs).save(path, self._checkpoint)


def _default_recipe(model: Architecture) -> DenoiserRecipe:
    """Taps in the middle, late and at the end; and never wider than the model, which matters for tiny ones."""
    hidden_layers = sorted({max(0, round(share * model.layers) - 1) for share in (0.5, 0.8, 1)})
    width = min(384, -(-model.hidden // 64) * 64)
    return DenoiserRecipe(tuple(hidden_layers), width, mlp=2 * width, refinement_mlp=8 * width // 3)
