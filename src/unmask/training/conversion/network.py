"""The parent in PyTorch, with the changes that are being learnt and their loss."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unmask.backends.torch import layers
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.converted import Changes
from unmask.training.attention import attend_blocks
from unmask.training.conversion.damping import dampers
from unmask.training.conversion.noise import Noise, Sheet
from unmask.training.corpus import Corpus
from unmask.training.objective import Figures, Learner, Leg
from unmask.training.precision import has_bfloat16

_SAMPLED_TOKENS = 2048  # that stand in for the part of the vocabulary that a batch never mentions
_LISTENED_ANSWERS = 6
# A step moves a tensor in proportion to its own size, so that one learning rate suits every model.
_UNITS = {"mask": 8, "inward": 0.5, "outward": 4, "matrix": 0.5, "vector": 0.1}


class Student(Learner):
    warm_up_steps = 5

    def __init__(self, start: Changes, parent: Checkpoint, corpus: Corpus, device: torch.device) -> None:
        self._start = start
        self._checkpoint = parent
        self._shape = shape = parent.architecture
        self._device = device
        self._shortlist = corpus.shortlist()
        self.noise = Noise(corpus, self._shortlist, start.recipe.block, shape.vocabulary, start.recipe.opening)

        dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
        names = [name for name in shape.shapes() if not (name == "head.weight" and parent.tied)]
        self._parent = {name: torch.from_numpy(parent.read(name)).to(device, dtype) for name in names}
        self._head = self._parent.get("head.weight", self._parent["embed.weight"])
        self._units = {name: self._unit(name) for name in start.tensors}
        adapted = {name: self._parent[name.replace(".inward", "")] for name in start.tensors if ".inward" in name}
        texts = (corpus[index].tokens for index in range(min(len(corpus), _LISTENED_ANSWERS)))
        self._dampers = dampers(adapted, map(self._read_causally, texts)) if adapted else {}
        tensors = {name: self._tensor(tensor) for name, tensor in start.tensors.items()}
        for name, damper in self._dampers.items():
            if not tensors[name.replace(".inward", ".outward")].any():  # it does nothing yet, so it can start quietly
                tensors[name] = damper.apply(tensors[name])
        self.weights = {name: self._scaled(name, tensor, -1).requires_grad_() for name, tensor in tensors.items()}

    def figures(self, batch: int) -> Figures:
        random = np.random.default_rng([len(self._start.legs), batch])
        sheet = self.noise.sheet(random)
        read = np.flatnonzero(sheet.rows.targets.worth)
        truth, likeliest, probabilities, own_share, worth, depth = (
            self._tensor(own[read]) for own in sheet.rows.targets
        )
        logprobs, column_of = self._logprobs(self.states(sheet)[self._tensor(read)], truth, likeliest, random)

        named = logprobs.gather(1, column_of[likeliest])
        others = logprobs.scatter(1, column_of[likeliest], -1e4).logsumexp(dim=1, keepdim=True)
        taught = torch.cat([probabilities, (1 - probabilities.sum(dim=1, keepdim=True)).clamp(min=0)], dim=1)
        divergence = (taught.xlogy(taught) - taught * torch.cat([named, others], dim=1)).sum(dim=1)
        surprise = -logprobs.gather(1, column_of[truth, None])[:, 0]
        losses = own_share * surprise + (1 - own_share) * divergence

        right = (logprobs.argmax(dim=1) == column_of[truth]).float()
        return {
            "loss": _mean(losses, worth),
            "drift": _mean(divergence, self._tensor(read < sheet.clean)),
            "right after a mask": _mean(right, (depth == 1) & (own_share < 1)),
        }

    def states(self, sheet: Sheet) -> Tensor:
        """What the head reads, for every row."""
        shape = self._shape
        block = sheet.block
        weights = self._changed()
        tokens = self._tensor(sheet.rows.tokens)
        anchors = self._tensor(sheet.anchors)
        masked = tokens == shape.vocabulary
        x = torch.where(masked[:, None], weights["mask"], weights["embed.weight"][tokens * ~masked])
        turn = layers.turn_at(shape.rope, self._tensor(sheet.rows.positions))
        sizes = [sheet.clean, block * len(anchors), *sheet.gapped]
        # The parent relies on a first row that sees nothing else: it is where idle attention goes.
        visible = torch.ones([max(sheet.gapped, default=1)] * 2, dtype=torch.bool, device=self._device)
        visible[0, 1:] = False

        def attend(_: int, *parts: Tensor) -> Tensor:
            clean, blocks, *gapped = zip(*(part.split(sizes) for part in parts), strict=True)
            queries, keys, values = (part.unflatten(0, (-1, block)) for part in blocks)
            noisy = attend_blocks(queries, keys, values, clean[1], clean[2], anchors)
            return torch.cat([_attend(clean, None), noisy, *(_attend(text, visible) for text in gapped)])

        for layer in range(shape.layers):
            x = layers.run_layer(weights, layer, x, shape, turn, attend)
        return layers.norm(weights, "norm", x, shape.eps)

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

    def _read_causally(self, tokens: np.ndarray) -> None:
        x = self._parent["embed.weight"][self._tensor(tokens)]
        turn = layers.turn_at(self._shape.rope, torch.arange(len(x), device=self._device))
        for layer in range(self._shape.layers):
            x = layers.run_layer(self._parent, layer, x, self._shape, turn, lambda _, *parts: _attend(parts, None))

    def _logprobs(
        self, states: Tensor, truth: Tensor, likeliest: Tensor, random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """A sampled softmax, and each token's column in it. The whole head would cost a quarter of the step."""
        listed = np.union1d(self._shortlist, torch.cat([truth, likeliest.flatten()]).cpu().numpy())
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


def _attend(parts: tuple[Tensor, ...], visible: Tensor | None) -> Tensor:
    """Within one text, causally unless `visible` is given."""
    queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
    visible = None if visible is None else visible[: len(parts[0]), : len(parts[0])]
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=visible is None, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
