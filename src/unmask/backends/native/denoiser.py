"""Runs a block denoiser on the CPU, whichever backend runs the model. `training.network` is its plain twin.

The denoiser is small and its tree search is sequential, so on a GPU it would mostly wait for the host.
"""

from collections.abc import Sequence

import numpy as np

from unmask import _core
from unmask.backends.interface import PAGE, Guess, Row, causal_rows
from unmask.backends.native.packing import Packer, interleave, matrix_of
from unmask.backends.native.stack import Stack
from unmask.checkpoint import Checkpoint
from unmask.checkpoint.denoiser import FROM_SHORTLIST, GATES, GUESSES, LENGTH_CLASS, LENGTH_CLASSES, DenoiserWeights
from unmask.storage import Floats

_CANDIDATES = 6  # from the shortlist, per node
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
        self.taps, self.block = recipe.taps, recipe.block
        self._machine = machine
        self._eps = recipe.body.eps
        self._embedding = checkpoint.table("embed.weight")
        self._shortlist = weights.shortlist
        tensors = weights.tensors
        self._small = {name: t for name, t in tensors.items() if t.ndim == 1 or not name.endswith(".weight")}

        # The model's own output head, cut to the shortlist and folded into the denoiser's projection.
        head_rows = checkpoint.table("head.weight")
        pieces = np.array_split(weights.shortlist, -(-len(weights.shortlist) // _ROWS_AT_ONCE))
        matrices = {
            "head": np.concatenate([head_rows[piece.tolist()] @ tensors["output.weight"] for piece in pieces]),
            "gate": np.concatenate([tensors["gate.weight"], tensors["gate.choices"]]),
            **{name: tensors[f"{name}.weight"] for name in ("embed", "gist", "context", "path")},
        }
        for step in (f"refine.{index}" for index in range(recipe.refinements)):
            matrices[f"{step}.gate_up"] = interleave([tensors[f"{step}.gate.weight"], tensors[f"{step}.up.weight"]])
            matrices[f"{step}.down"] = tensors[f"{step}.down.weight"]
        packer = Packer(machine, "int8" if int8 else "float32")
        self._matrices = {
            name: matrix_of(dict(packer.matrix(name, matrix)), name, matrix.shape[1])
            for name, matrix in matrices.items()
        }
        body: dict[str, np.ndarray] = {}
        for index in range(recipe.layers):
            own = {name: tensors[f"layers.{index}.{name}"] for name in recipe.body.layer_shapes(index)}
            body.update(packer.layer(f"layers.{index}", own))
        self._body = Stack(machine, recipe.body, body, page_count, half=int8)

    def observe(self, pages: Sequence[int], start: int, states: Floats, following: Sequence[int]) -> Floats:
        inputs = np.concatenate([unit_rows(states), self._embedding[following][:, None]], axis=1)
        inputs = (inputs - self._small["input.mean"]) * self._small["input.scale"]
        gists = self._apply("gist", inputs.reshape(len(states), -1), self._recipe.width)
        context = self._apply("context", gists, self._recipe.layers * 2 * self._recipe.width, norm="gist_norm")
        self._body.inject([(pages, causal_rows(following, start))], context)
        return gists[-1]

    def denoise(self, pages: Sequence[int], start: int, gist: Floats, noisy: Sequence[int], match: int) -> Floats:
        length = LENGTH_CLASS[match]
        x = gist + self._small["block.slots"] + self._small["block.match"][length]
        embedded = self._embed(noisy)
        embedded[1:] *= self._small["block.trust"][length]
        x[: len(noisy)] += embedded

        skipped = max(0, start - self._recipe.window) // PAGE  # whole pages that lie outside the window
        first = start - skipped * PAGE
        rows = [Row(0, start + slot, first + slot, first + self.block) for slot in range(self.block)]
        self._body.forward([(pages[skipped:], rows)], x)
        return x

    def refine(
        self, slot: Floats, memories: Floats | None, tokens: Sequence[int], guesses: Sequence[Sequence[Guess]]
    ) -> tuple[Floats, list[dict[int, float]]]:
        count, width = len(tokens), self._recipe.width
        padded = [[*own, *[Guess(0, 0, 0)] * (GUESSES - len(own))] for own in guesses]
        embedded = self._embed([*tokens, *(guess.token for own in guesses for guess in own)])
        present = np.array([[guess.length > 0 for guess in own] for own in padded])
        guessed = np.zeros((count, GUESSES, width), np.float32)
        guessed[present] = embedded[count:]

        lengths = [[rank * LENGTH_CLASSES + LENGTH_CLASS[g.length] for rank, g in enumerate(own)] for own in padded]
        chances = np.array([[guess.chance for guess in own] for own in padded], np.float32)
        x = slot + self._small["guess.length"][lengths].sum(axis=1) + np.dot(chances, self._small["guess.chance"])
        path = [np.zeros_like(x) if memories is None else memories, embedded[:count], guessed[:, 0]]
        self._machine.multiply(self._matrices["path"], np.concatenate(path, axis=1), x, _core.Emit.ADD)
        for step in (f"refine.{index}" for index in range(self._recipe.refinements)):
            inner = self._apply(
                f"{step}.gate_up", x, self._recipe.refinement_mlp, f"{step}.mlp_norm", _core.Emit.SWIGLU
            )
            self._machine.multiply(self._matrices[f"{step}.down"], inner, x, _core.Emit.ADD)

        asked = self._apply("gate", x, width + GATES, norm="norm")
        gates = asked[:, width:]
        affinity = (guessed * asked[:, None, :width]).sum(axis=2) / width**0.5
        gates[:, :GUESSES] = np.where(present, gates[:, :GUESSES] + affinity, -np.inf)
        gates = np.exp(gates - gates.max(axis=1, keepdims=True))
        return unit_rows(x), self._candidates(x, gates / gates.sum(axis=1, keepdims=True), guesses)

    def copy_page(self, source: int, target: int) -> None:
        self._body.copy_page(source, target)

    def empty_pages(self, pages: Sequence[int]) -> None:
        self._body.empty_pages(pages)

    def _candidates(self, x: Floats, gates: Floats, guesses: Sequence[Sequence[Guess]]) -> list[dict[int, float]]:
        shape = (len(x), min(_CANDIDATES, len(self._shortlist)))
        places, logprobs = np.empty(shape, np.int32), np.empty(shape, np.float32)
        self._machine.rank(self._apply("head", x, len(self._shortlist), norm="norm"), places, logprobs)
        named = (np.exp(logprobs) * gates[:, FROM_SHORTLIST, None]).tolist()
        candidates = [dict(zip(*own, strict=True)) for own in zip(self._shortlist[places].tolist(), named, strict=True)]
        for chances, own, copying in zip(candidates, guesses, gates.tolist(), strict=True):
            for guess, chance in zip(own, copying, strict=False):
                chances[guess.token] = chances.get(guess.token, 0) + chance
        return candidates

    def _embed(self, tokens: Sequence[int]) -> Floats:
        rows = (self._embedding[tokens] - self._small["input.mean"][-1]) * self._small["input.scale"][-1]
        return self._apply("embed", rows, self._recipe.width)

    def _apply(self, matrix: str, x: Floats, width: int, norm: str = "", emit: _core.Emit = _core.Emit.STORE) -> Floats:
        out = np.empty((len(x), width), np.float32)
        self._machine.multiply(self._matrices[matrix], x, out, emit, self._small.get(f"{norm}.weight"), self._eps)
        return out
