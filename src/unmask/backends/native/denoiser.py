"""Runs a block denoiser on the CPU, whichever backend runs the model. `training.denoiser` has its plain twin.

The denoiser is small and its tree search is sequential, so on a GPU it would mostly wait for the host.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from unmask import _core
from unmask.backends.interface import PAGE, Guess, Row, causal_rows
from unmask.backends.native.packing import Packer, interleave
from unmask.backends.native.stack import Stack
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import GUESSES, LENGTH_CLASS, LENGTH_CLASSES, DenoiserWeights
from unmask.storage import Floats, Table

_NAMED = 6  # tokens of the shortlist, for each node
_EMBEDDINGS_KEPT = 4096
_ROWS_AT_ONCE = 512


def unit_rows(x: Floats) -> Floats:
    """Scales the last axis to a mean square of 1."""
    return x / np.sqrt(np.square(x).sum(-1, keepdims=True) / x.shape[-1] + 1e-6)


class NativeDenoiser:
    def __init__(
        self,
        weights: DenoiserWeights,
        checkpoint: Checkpoint,
        machine: _core.Machine,
        page_count: int,
        int8: bool = True,
    ) -> None:
        self._recipe = recipe = weights.recipe
        self.hidden_layers = recipe.hidden_layers
        self.block = recipe.block
        self._machine = machine
        self._eps = recipe.body.eps
        self._embedding = checkpoint.table("embed.weight")
        self._named = min(_NAMED, len(weights.shortlist))
        tensors = weights.tensors
        packer = Packer(machine, "int8" if int8 else "float32")
        self._mean = tensors["input.mean"]
        self._scale = tensors["input.scale"]
        self._openings = tensors["block.match"][:, None] + tensors["block.slots"]
        self._trust = tensors["block.trust"]
        self._hidden_state_norm = tensors["gist_norm.weight"]
        self._hidden_state, self._context = (packer.lone(tensors[f"{name}.weight"]) for name in ("gist", "context"))
        self._embed = _embedder(weights, self._embedding, machine, packer)
        self._refiner = _refiner(weights, checkpoint.table("head.weight"), machine, packer)

        body: dict[str, np.ndarray] = {}
        for index in range(recipe.layers):
            own = {name: tensors[f"layers.{index}.{name}"] for name in recipe.body.layer_shapes(index)}
            body.update(packer.layer(f"layers.{index}", own))
        self._body = Stack(machine, recipe.body, body, page_count, half=int8)

    def observe(self, pages: Sequence[int], start: int, states: Floats, following: Sequence[int]) -> Floats:
        inputs = np.concatenate([unit_rows(states), self._embedding[following][:, None]], axis=1)
        inputs = ((inputs - self._mean) * self._scale).reshape(len(states), -1)
        hidden_states = np.empty((len(states), self._recipe.width), np.float32)
        context = np.empty((len(states), self._recipe.layers * 2 * self._recipe.width), np.float32)
        self._machine.multiply(self._hidden_state, inputs, hidden_states)
        self._machine.multiply(self._context, hidden_states, context, norm=self._hidden_state_norm, eps=self._eps)
        self._body.inject([(pages, causal_rows(following, start))], context)
        return hidden_states[-1]

    def denoise(
        self, pages: Sequence[int], start: int, hidden_state: Floats, noisy: Sequence[int], match: int
    ) -> Floats:
        x = hidden_state + self._openings[LENGTH_CLASS[match]]
        embedded = np.array([self._embed(token) for token in noisy])
        embedded[1:] *= self._trust[LENGTH_CLASS[match]]
        x[: len(noisy)] += embedded

        skipped = max(0, start - self._recipe.window) // PAGE  # whole pages that lie outside the window
        first = start - skipped * PAGE
        rows = [Row(0, start + slot, first + slot, first + self.block) for slot in range(self.block)]
        self._body.forward([(pages[skipped:], rows)], x)
        return x

    def refine(
        self, slot: Floats, memories: Floats | None, tokens: Sequence[int], guesses: Sequence[Sequence[Guess]]
    ) -> tuple[Floats, list[dict[int, float]]]:
        embedded = []
        for token, own in zip(tokens, guesses, strict=True):
            embedded += [self._embed(token), *(self._embed(guess.token) for guess in own)]
        after = np.empty((len(tokens), self._recipe.width), np.float32)
        return after, self._refiner.refine(slot, memories, np.array(embedded), guesses, self._named, after)

    def copy_page(self, source: int, target: int) -> None:
        self._body.copy_page(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self._body.empty_pages(pages)


def _embedder(
    weights: DenoiserWeights, table: Table, machine: _core.Machine, packer: Packer
) -> Callable[[int], Floats]:
    matrix = packer.lone(weights.tensors["embed.weight"])
    width = weights.recipe.width
    mean = weights.tensors["input.mean"][-1]
    scale = weights.tensors["input.scale"][-1]

    @functools.lru_cache(_EMBEDDINGS_KEPT)
    def embed(token: int) -> Floats:
        machine.multiply(matrix, (table[[token]] - mean) * scale, embedded := np.empty((1, width), np.float32))
        return embedded[0]

    return embed


def _refiner(weights: DenoiserWeights, head: Table, machine: _core.Machine, packer: Packer) -> _core.Refiner:
    tensors = weights.tensors

    def step(name: str) -> tuple[Floats, _core.Matrix, _core.Matrix]:
        norm, gate, up, down = (tensors[f"{name}.{part}.weight"] for part in ("mlp_norm", "gate", "up", "down"))
        return norm, packer.lone(interleave([gate, up])), packer.lone(down)

    # The model's own output head, cut to the shortlist and folded into the denoiser's projection.
    pieces = np.array_split(weights.shortlist, -(-len(weights.shortlist) // _ROWS_AT_ONCE))
    folded = np.concatenate([head[piece.tolist()] @ tensors["output.weight"] for piece in pieces])
    return _core.Refiner(
        machine,
        by_length=tensors["guess.length"].reshape(GUESSES, LENGTH_CLASSES, -1).take(LENGTH_CLASS, axis=1),
        by_probability=tensors["guess.chance"],
        path=packer.lone(tensors["path.weight"]),
        steps=[step(f"refine.{index}") for index in range(weights.recipe.refinements)],
        norm=tensors["norm.weight"],
        eps=weights.recipe.body.eps,
        gate=packer.lone(np.concatenate([tensors["gate.weight"], tensors["gate.choices"]])),
        head=packer.lone(folded),
        shortlist=weights.shortlist,
    )
