"""The loss that makes a parent model a block diffusion model."""

import numpy as np
import torch
from torch import Tensor

from unmask.backends.torch import layers
from unmask.loading.changes import Changes
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.converted import ConversionRecipe
from unmask.training.attention import attend_blocks, attend_within
from unmask.training.conversion.noise import Noise, Sheet
from unmask.training.corpus import Corpus
from unmask.training.objective import Figures
from unmask.training.student import Student


class DiffusionStudent(Student):
    def __init__(
        self, start: Changes[ConversionRecipe], parent: Checkpoint, corpus: Corpus, device: torch.device
    ) -> None:
        shortlist = corpus.shortlist()
        super().__init__(start, parent, (corpus[index].tokens for index in range(len(corpus))), shortlist, device)
        self.noise = Noise(corpus, shortlist, start.recipe.block, parent.architecture.vocabulary, start.recipe.opening)

    def figures(self, batch: int) -> Figures:
        random = np.random.default_rng([len(self._start.legs), batch])
        sheet = self.noise.sheet(random)
        read = np.flatnonzero(sheet.rows.targets.worth)
        truth, likeliest, probabilities, own_share, worth, depth = (
            self._tensor(own[read]) for own in sheet.rows.targets
        )
        mentioned = torch.cat([truth, likeliest.flatten()])
        logprobs, column_of = self._logprobs(self.states(sheet)[self._tensor(read)], mentioned, random)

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
            return torch.cat([attend_within(clean, None), noisy, *(attend_within(text, visible) for text in gapped)])

        for layer in range(shape.layers):
            x = layers.run_layer(weights, layer, x, shape, turn, attend)
        return layers.norm(weights, "norm", x, shape.eps)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
