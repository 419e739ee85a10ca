"""The optimisation loop, and the checkpoint from which it resumes."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from unmask.checkpoint import Checkpoint
from unmask.checkpoint.denoiser import DenoiserWeights, Recipe
from unmask.errors import UnmaskError
from unmask.storage import TensorFile, write_tensors
from unmask.training.examples import Examples
from unmask.training.network import Network
from unmask.training.optimiser import Optimiser

FORMAT_VERSION = "1"
_FORMAT = "unmask-training-checkpoint"
_WARM_UP_STEPS = 30
_SAVE_EVERY_S = 120


class Trainer:
    def __init__(self, start: DenoiserWeights, checkpoint: Checkpoint, device: torch.device, path: Path) -> None:
        self._network = Network(start, checkpoint, device)
        self._optimiser = Optimiser(self._network.weights)
        self._device = device
        self._path = path
        self.legs = start.legs
        self.steps = self.blocks = 0
        self.seconds = 0.0

    @classmethod
    def resume(cls, path: Path, checkpoint: Checkpoint, device: torch.device) -> "Trainer":
        file = TensorFile(path, "delete it to train again on the text that is already written")
        if (file.metadata.get("format"), file.metadata.get("version")) != (_FORMAT, FORMAT_VERSION):
            raise UnmaskError(f"{path} is not a checkpoint that this version of unmask can read; upgrade unmask.")
        recipe = Recipe.from_json(file.metadata["recipe"])
        tensors = {name: file.read(name) for name in recipe.shapes(checkpoint.architecture.hidden)}
        start = DenoiserWeights(recipe, tensors, file.read("shortlist"), json.loads(file.metadata["legs"]))
        trainer = cls(start, checkpoint, device, path)
        for name, tensor in trainer._optimiser.state.items():
            tensor.copy_(torch.from_numpy(file.read(name)))
        trainer.steps, trainer.blocks, trainer.seconds = json.loads(file.metadata["progress"])
        return trainer

    def weights(self) -> DenoiserWeights:
        return DenoiserWeights(self._network.recipe, self._network.tensors(), self._network.shortlist, self.legs)

    def train(self, examples: Examples, blocks: int, seconds: float, report: Callable[[float, float], None]) -> None:
        """Steps until `seconds` have been spent in all. The learning rate follows the clock down to nothing."""
        saved_at = self.seconds
        while self.seconds < seconds or not self.steps:
            began = time.monotonic()
            left = 1 - self.seconds / max(seconds, 1e-9)
            rate = min((self.steps + 1) / _WARM_UP_STEPS, 1, 0.02 + left / 0.7)
            result = self.step(examples, blocks, rate)
            self.seconds += time.monotonic() - began
            report(*result)
            if self.seconds - saved_at > min(_SAVE_EVERY_S, seconds / 10):
                self.save()
                saved_at = self.seconds
        self.save()

    def step(self, examples: Examples, blocks: int, rate: float) -> tuple[float, float]:
        # Seeded by the step, so that a resumed run draws what it would have drawn.
        batch = examples.batch(blocks, np.random.default_rng([len(self.legs), self.steps]))
        with torch.autocast(self._device.type, torch.bfloat16, enabled=_has_bfloat16(self._device)):
            loss, run = self._network.loss(batch)
        if not math.isfinite(loss.item()):
            raise UnmaskError(
                f"The loss is not finite at step {self.steps + 1}; run again to resume from {self._path}."
            )
        loss.backward()
        self.steps += 1
        self.blocks += blocks
        self._optimiser.step(self.steps, rate)
        return loss.item(), run.item()

    def save(self) -> None:
        weights = self.weights()
        state = {name: tensor.cpu().numpy() for name, tensor in self._optimiser.state.items()}
        if not all(np.isfinite(tensor).all() for tensor in weights.tensors.values()):
            raise UnmaskError(
                f"The weights are not finite at step {self.steps}; run again to resume from {self._path}."
            )
        metadata = {
            "format": _FORMAT,
            "version": FORMAT_VERSION,
            "recipe": weights.recipe.to_json(),
            "legs": json.dumps(self.legs),
            "progress": json.dumps([self.steps, self.blocks, self.seconds]),
        }
        write_tensors(self._path, {"shortlist": weights.shortlist, **weights.tensors, **state}.items(), metadata)


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
