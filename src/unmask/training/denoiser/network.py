"""The block denoiser in PyTorch, over many blocks at once, with its loss."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from unmask.backends.torch import layers
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import (
    FROM_SHORTLIST,
    GUESSES,
    LENGTH_CLASSES,
    UNNAMED,
    DenoiserRecipe,
    DenoiserWeights,
    is_matrix,
)
from unmask.storage import Floats
from unmask.training.attention import attend_blocks
from unmask.training.corpus import WrittenAnswer
from unmask.training.denoiser.examples import Batch

_PICK_SHARE = 0.5  # of the target that is the model's first choice; the rest is its whole distribution


def untrained(
    recipe: DenoiserRecipe, checkpoint: Checkpoint, sample: Sequence[WrittenAnswer], shortlist: NDArray[np.int32]
) -> DenoiserWeights:
    random = np.random.default_rng(0)

    def initial(name: str, shape: tuple[int, ...]) -> Floats:
        if len(shape) == 1 or name == "block.trust":
            return np.ones(shape, np.float32)
        if name.endswith((".out.weight", ".down.weight", "output.weight", "choices")) or name == "gate.weight":
            return np.zeros(shape, np.float32)  # each branch starts as the identity, and each choice as even odds
        return random.normal(0, shape[1] ** -0.5 if is_matrix(name, shape) else 0.2, shape).astype(np.float32)

    tensors = {name: initial(name, shape) for name, shape in recipe.shapes(checkpoint.architecture.hidden).items()}
    table = checkpoint.table("embed.weight")
    inputs = np.concatenate(
        [
            np.concatenate([answer.states, table[answer.tokens[1:].tolist()][:, None]], axis=1)[
                answer.prompt_length - 1 :
            ]
            for answer in sample
        ]
    )
    spread = inputs.std(axis=0)
    tensors["input.mean"] = inputs.mean(axis=0)
    tensors["input.scale"] = 1 / (spread + 0.1 * spread.mean(axis=1, keepdims=True) + 1e-6)
    return DenoiserWeights(recipe, tensors, shortlist, [])


class Network:
    def __init__(self, start: DenoiserWeights, checkpoint: Checkpoint, device: torch.device) -> None:
        self.recipe = start.recipe
        self.weights = {
            name: torch.tensor(tensor, device=device, requires_grad=not name.startswith("input."))
            for name, tensor in start.tensors.items()
        }
        self._body = start.recipe.body
        self._embedding = torch.from_numpy(checkpoint.read("embed.weight")).to(device)
        self._head = torch.from_numpy(checkpoint.table("head.weight")[start.shortlist.tolist()]).to(device)
        self._head -= self._head.mean(dim=0)  # changes no probability, and steadies the gradient
        self._place = torch.full((checkpoint.architecture.vocabulary,), -1, device=device)
        self._place[torch.from_numpy(start.shortlist).long()] = torch.arange(len(start.shortlist), device=device)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and how many of a block's slots the denoiser expects to get right in a row."""
        probabilities, unnamed = self.predict(batch)
        target = (1 - _PICK_SHARE) * batch.probabilities
        target[..., 0] += _PICK_SHARE
        target = target * (probabilities > 0)
        entropy = (
            -(target * (probabilities + 1e-9).log()).sum(-1)
            - (1 - target.sum(-1)).clamp(min=0) * (unnamed + 1e-9).log()
        )

        # A slot counts only if those before it are right, and when it is right it lets the later ones count.
        first_choice = probabilities[..., 0].detach() * batch.valid
        reach = ((0.5 + 0.5 * first_choice) * batch.valid).cumprod(dim=1)
        worth = reach.flip(1).cumsum(dim=1).flip(1)
        return (worth * entropy).sum() / worth.sum(), first_choice.cumprod(dim=1).sum(dim=1).mean()

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The probabilities that the denoiser gives to `batch.likeliest`, and to tokens that it cannot name."""
        noisy, tokens, guessed = self._embed(batch.noisy, batch.tokens, batch.guesses)
        x = layers.norm(self.weights, "norm", self._refine(self._denoise(batch, noisy), batch, tokens, guessed), 1e-6)

        affinity = (guessed * layers.linear(self.weights, "gate", x)[..., None, :]).sum(-1) / self.recipe.width**0.5
        affinity = affinity.float().masked_fill(batch.guesses < 0, -math.inf)
        gates = (x @ self.weights["gate.choices"].T + functional.pad(affinity, (0, 2))).float().softmax(dim=-1)

        logits = functional.linear(x, self._head @ self.weights["output.weight"])
        places = self._place[batch.likeliest]
        named = logits.float().log_softmax(dim=-1).gather(-1, places.clamp(min=0)).exp() * (places >= 0)
        copied = ((batch.likeliest[..., None] == batch.guesses[..., None, :]) * gates[..., None, :GUESSES]).sum(-1)
        return named * gates[..., FROM_SHORTLIST, None] + copied, gates[..., UNNAMED]

    def _embed(self, *groups: Tensor) -> list[Tensor]:
        """Projects each distinct token once. A token of -1 is all zeros."""
        distinct, places = torch.cat([group.flatten() for group in groups]).unique(return_inverse=True)
        rows = (self._embedding[distinct] - self.weights["input.mean"][-1]) * self.weights["input.scale"][-1]
        table = layers.linear(self.weights, "embed", rows) * (distinct >= 0)[:, None]
        pieces = places.split([group.numel() for group in groups])
        return [functional.embedding(piece.view_as(group), table) for piece, group in zip(pieces, groups, strict=True)]

    def _denoise(self, batch: Batch, noisy: Tensor) -> Tensor:
        weights = self.weights
        body = self._body
        block = self.recipe.block
        inputs = torch.cat([batch.states.float(), self._embedding[batch.following][:, None]], dim=1)
        hidden_states = layers.linear(
            weights, "gist", inputs.sub_(weights["input.mean"]).mul_(weights["input.scale"]).flatten(1)
        )
        context = layers.linear(weights, "context", layers.norm(weights, "gist_norm", hidden_states, body.eps))
        keys_and_values = context.chunk(2 * body.layers, dim=1)
        context_turn = layers.turn_at(body.rope, batch.positions)

        trusted = torch.cat([noisy[:, :1], noisy[:, 1:] * weights["block.trust"][batch.match, None]], dim=1)
        x = (
            (hidden_states[batch.newest] + weights["block.match"][batch.match])[:, None]
            + weights["block.slots"]
            + trusted
        )
        turn = layers.turn_at(body.rope, (batch.anchors[:, None] + torch.arange(block, device=x.device)).flatten())
        lengths, counts = (list(sizes) for sizes in zip(*batch.sizes, strict=True))

        def attend(layer: int, *own: Tensor) -> Tensor:
            keys = layers.finish_heads(weights, f"layers.{layer}.k", keys_and_values[2 * layer], body, context_turn)
            values = keys_and_values[2 * layer + 1].unflatten(-1, (body.heads, -1))
            per_answer = zip(
                *(part.unflatten(0, (-1, block)).split(counts) for part in own),
                keys.split(lengths),
                values.split(lengths),
                batch.anchors.split(counts),
                strict=True,
            )
            return torch.cat([attend_blocks(*parts) for parts in per_answer])

        x = x.flatten(0, 1)
        for layer in range(body.layers):
            x = layers.run_layer(weights, layer, x, body, turn, attend)
        return x.unflatten(0, (-1, block))

    def _refine(self, slots: Tensor, batch: Batch, tokens: Tensor, guessed: Tensor) -> Tensor:
        """Walks the true path through each block, carrying a memory from slot to slot."""
        weights = self.weights
        lengths = batch.guess_lengths + LENGTH_CLASSES * torch.arange(GUESSES, device=slots.device)
        slots = slots + functional.embedding(lengths, weights["guess.length"]).sum(dim=2)
        slots = slots + batch.guess_probabilities @ weights["guess.chance"]
        from_memory, from_tokens = weights["path.weight"].split([self.recipe.width, 2 * self.recipe.width], dim=1)
        slots = slots + functional.linear(torch.cat([tokens, guessed[:, :, 0]], dim=-1), from_tokens)

        refined: list[Tensor] = []
        for x in slots.unbind(dim=1):
            if refined:
                x = x + functional.linear(layers.unit_rows(refined[-1], self._body.eps), from_memory)
            for step in range(self.recipe.refinements):
                x = x + layers.mlp(weights, f"refine.{step}", x, self._body.eps)
            refined.append(x)
        return torch.stack(refined, dim=1)
