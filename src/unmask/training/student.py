"""A parent model in PyTorch, with the changes to it that are being learnt."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unmask.backends.torch import layers
from unmask.errors import UnmaskError
from unmask.loading.changes import AnyRecipe, Changes
from unmask.loading.checkpoint import Checkpoint
from unmask.storage import Floats
from unmask.training.attention import attend_causally
from unmask.training.damping import dampers
from unmask.training.objective import Learner, Leg
from unmask.training.precision import has_bfloat16

_SAMPLED_TOKENS = 2048  # that stand in for the part of the vocabulary that a batch never mentions
_LISTENED_ANSWERS = 6
# A step moves a tensor in proportion to its own size, so that one learning rate suits every model.
_UNITS = {"mask": 8, "inward": 0.5, "outward": 4, "matrix": 0.5, "vector": 0.1}


def unchanged(recipe: AnyRecipe, parent: Checkpoint) -> Changes[AnyRecipe]:
    """The parent itself. A mask starts as its average token."""
    _refuse_untrainable(parent)
    random = np.random.default_rng(0)

    def initial(name: str, shape: tuple[int, ...]) -> Floats:
        if name == "mask":
            return parent.read("embed.weight").mean(axis=0)
        return random.normal(0, shape[-1] ** -0.5 * (".inward" in name), shape).astype(np.float32)

    tensors = {name: initial(name, shape) for name, shape in recipe.shapes(parent.architecture).items()}
    return Changes(recipe, tensors, [])


def _refuse_untrainable(parent: Checkpoint) -> None:
    shape = parent.architecture
    obstacles = {
        "sliding windows": shape.window,
        "recurrent layers": shape.state_elements,
        "scaled or per-layer embeddings": shape.embedding_scale != 1 or shape.layer_embedding,
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise UnmaskError(f"{parent.name} has {' and '.join(found)}, which cannot be trained here; name another model.")


class Student(Learner):
    warm_up_steps = 5

    def __init__(
        self,
        start: Changes[Any],
        parent: Checkpoint,
        texts: Iterable[np.ndarray],
        shortlist: np.ndarray,
        device: torch.device,
    ) -> None:
        """`texts` are ordinary ones in the parent's tokens, and `shortlist` has the commonest of those."""
        self._start = start
        self._checkpoint = parent
        self._shape = shape = parent.architecture
        self._device = device
        self._shortlist = shortlist

        dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
        names = [name for name in shape.shapes() if not (name == "head.weight" and parent.tied)]
        self._parent = {name: torch.from_numpy(parent.read(name)).to(device, dtype) for name in names}
        self._head = self._parent.get("head.weight", self._parent["embed.weight"])
        self._units = {name: self._unit(name) for name in start.tensors}
        adapted = {name: self._parent[name.replace(".inward", "")] for name in start.tensors if ".inward" in name}
        passes = (self._read_causally(self._parent, [text]) for text in itertools.islice(texts, _LISTENED_ANSWERS))
        self._dampers = dampers(adapted, passes) if adapted else {}
        tensors = {name: self._tensor(tensor) for name, tensor in start.tensors.items()}
        for name, damper in self._dampers.items():
            if not tensors[name.replace(".inward", ".outward")].any():  # it does nothing yet, so it can start quietly
                tensors[name] = damper.apply(tensors[name])
        self.weights = {name: self._scaled(name, tensor, -1).requires_grad_() for name, tensor in tensors.items()}

    def save(self, path: Path, legs: list[Leg]) -> None:
        tensors = {name: self._scaled(name, weight).detach().cpu().numpy() for name, weight in self.weights.items()}
        Changes(self._start.recipe, tensors, legs).save(path, self._checkpoint)

    def _changed(self) -> dict[str, Tensor]:
        weights = dict(self._parent)
        for name, weight in self.weights.items():
            change = self._scaled(name, weight)
            if name in self._parent:
                weights[name] = self._parent[name] + change
            else:
                weights[name.removesuffix(".weight")] = change
        return weights

    def _scaled(self, name: str, weight: Tensor, power: int = 1) -> Tensor:
        """From what the optimiser moves to what it stands for, or with a power of -1, back."""
        weight = weight * self._units[name] ** power
        return self._dampers[name].apply(weight, power) if name in self._dampers else weight

    def _read_causally(self, weights: layers.Weights, texts: Sequence[np.ndarray]) -> Sequence[Tensor]:
        """The last layer's output for each text."""
        lengths = [len(text) for text in texts]
        x = weights["embed.weight"][self._tensor(np.concatenate(texts))]
        turn = layers.turn_at(self._shape.rope, self._tensor(np.concatenate([np.arange(own) for own in lengths])))

        for layer in range(self._shape.layers):
            x = layers.run_layer(weights, layer, x, self._shape, turn, attend_causally(lengths))
        return x.split(lengths)

    def _logprobs(self, states: Tensor, mentioned: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A sampled softmax, and each token's column in it. The whole head would cost a quarter of the step."""
        listed = np.union1d(self._shortlist, mentioned.cpu().numpy())
        unlisted = np.setdiff1d(np.arange(self._shape.vocabulary), listed, assume_unique=True)
        sample = random.permutation(unlisted)[:_SAMPLED_TOKENS]
        tokens = self._tensor(np.concatenate([listed, sample]))
        logits = functional.linear(states, self._head[tokens]).float()
        if len(sample):
            logits[:, len(listed) :] += math.log(len(unlisted) / len(sample))
        column_of = torch.zeros(self._shape.vocabulary, dtype=torch.long, device=self._device)
        column_of[tokens] = torch.arange(len(tokens), device=self._device)
        return logits.log_softmax(dim=1), column_of

    def _unit(self, name: str) -> float:
        if ".inward" in name:
            return _UNITS["inward"]
        parent = self._parent["embed.weight" if name == "mask" else name.replace(".outward", "")]
        kind = "outward" if ".outward" in name else name if name == "mask" else ("vector", "matrix")[parent.ndim - 1]
        # Summed by NumPy, whose result does not depend on the number of threads.
        return _UNITS[kind] * max(1e-3, math.sqrt(np.square(parent[:4096].float().cpu().numpy()).mean()))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
