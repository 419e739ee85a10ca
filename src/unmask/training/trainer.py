"""The optimisation loop, and the checkpoint from which it resumes."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from unmask.errors import UnmaskError
from unmask.storage import TensorFile, write_tensors
from unmask.training.objective import Learner
from unmask.training.optimiser import Optimiser
from unmask.training.precision import fast_precision
from unmask.training.team import Team

FORMAT_VERSION = "2"
_FORMAT = "unmask-training-checkpoint"
_SAVE_EVERY_S = 120


class TrainingBudget(NamedTuple):
    seconds: float
    steps: int | None = None  # if set, the clock is ignored, and the run can be repeated exactly
    accumulate: int = 1  # batches that each process adds to a step


class Trainer:
    """Resumes from `path` if there is a checkpoint."""

    def __init__(self, learner: Learner, team: Team, path: Path) -> None:
        self._learner = learner
        self._optimiser = Optimiser(learner.weights)
        self._state = {**learner.weights, **self._optimiser.state}
        self._device = next(iter(learner.weights.values())).device
        self._precision = fast_precision(self._device)
        self._team = team
        self._path = path
        self.steps = self.batches = 0
        self.seconds = 0.0
        if path.exists():
            self._resume()

    def train(self, budget: TrainingBudget, report: Callable[[dict[str, float]], None]) -> None:
        """Steps until the budget is spent, earlier attempts included. The learning rate follows it down to nothing."""
        saved_at = self.seconds
        while (left := 1 - (self.steps / budget.steps if budget.steps else self.seconds / budget.seconds)) > 0:
            rate = min((self.steps + 1) / self._learner.warm_up_steps, 1, 0.02 + left / 0.7)
            report(self.step(rate * self._learner.peak_rate, budget.accumulate))
            if self.seconds - saved_at > min(_SAVE_EVERY_S, budget.seconds / 10):
                self.save()
                saved_at = self.seconds
        self.save()

    def step(self, rate: float, accumulate: int = 1) -> dict[str, float]:
        began = time.monotonic()
        team = self._team
        totals: Counter[str] = Counter()
        for batch in range(team.rank, accumulate * team.size, team.size):
            with self._precision:
                figures = self._learner.figures(self.batches + batch)
            (figures["loss"] / accumulate).backward()
            totals.update({name: figure.item() / accumulate for name, figure in figures.items()})

        shared = torch.tensor(list(totals.values()), device=self._device)
        team.average([shared, *(weight.grad for weight in self._learner.weights.values() if weight.grad is not None)])
        means = dict(zip(totals, shared.tolist(), strict=True))
        if not math.isfinite(means["loss"]):
            raise self._diverged("loss is")
        self.steps += 1
        self.batches += accumulate * team.size
        self._optimiser.step(self.steps, rate)
        self.seconds += self._agreed(time.monotonic() - began)
        return means

    def save(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self._state.values()):
            raise self._diverged("weights are")
        if self._team.leads:
            progress = json.dumps([self.steps, self.batches, self.seconds])
            tensors = ((name, tensor.detach().cpu().numpy()) for name, tensor in self._state.items())
            metadata = {"format": _FORMAT, "version": FORMAT_VERSION, "progress": progress}
            write_tensors(self._path, tensors, metadata, header_bytes=256 * (len(self._state) + 4))

    def _agreed(self, seconds: float) -> float:
        """All processes go by one clock, so that they take the same rate and stop at the same step."""
        self._team.average([shared := torch.tensor(seconds, device=self._device)])
        return shared.item()

    @torch.no_grad()
    def _resume(self) -> None:
        file = TensorFile(self._path, "delete it to train again on the text that is already written")
        if (file.metadata.get("format"), file.metadata.get("version")) != (_FORMAT, FORMAT_VERSION):
            raise UnmaskError(f"{self._path} is not a checkpoint that this version of unmask can read; delete it.")
        for name, tensor in self._state.items():
            tensor.copy_(torch.from_numpy(file.read(name)))
        self.steps, self.batches, self.seconds = json.loads(file.metadata["progress"])

    def _diverged(self, what: str) -> UnmaskError:
        remedy = f"{self._path} holds the last good state" if self._path.exists() else "check the model's weights"
        return UnmaskError(f"The {what} not finite after step {self.steps}; {remedy}.")
