"""DFlash beside a compiled model. The model's hidden states never leave the device, nor do the denoiser's logits.

Its keys and values depend on nothing but those states. So it takes in every row of a pass, drafts included, as part
of that pass, and the model moves the accepted ones' along with its own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unmask.backends.guesses import CANDIDATES, blended, ranking_of
from unmask.backends.interface import PAGE, Guess, Segment, block_rows, pages_for
from unmask.backends.torch import layers
from unmask.backends.torch.compiled import attention
from unmask.backends.torch.compiled.backend import CompiledBackend
from unmask.backends.torch.compiled.graphs import Graphs, compiled
from unmask.backends.torch.compiled.head import Head
from unmask.backends.torch.compiled.stack import Stack
from unmask.backends.torch.compiled.warm_up import all_made, say_eager
from unmask.backends.torch.dflash import TorchDFlash
from unmask.backends.torch.products import joined
from unmask.backends.torch.transfer import fill, received, sent
from unmask.loading.dflash import DFlash
from unmask.storage import Floats


def open_dflash(dflash: DFlash, model: CompiledBackend) -> TorchDFlash:
    """The eager one, if need be."""
    if not _is_plain(dflash):
        say_eager(dflash.name, "only DFlash's first kind of layer can be compiled")
        return TorchDFlash(dflash, model)
    denoiser = CompiledDFlash(dflash, model)
    if all_made(dflash.name, denoiser.first_calls):
        denoiser.attach()
        return denoiser
    del denoiser  # before its weights are loaded again
    return TorchDFlash(dflash, model)


def _is_plain(dflash: DFlash) -> bool:
    """Whether its layers are ordinary ones, and each slot's tokens owe nothing to the slot before."""
    unusual = dflash.convolution or dflash.selector_rank or dflash.bigram_rank or dflash.logit_scale != 1
    return not (unusual or any(dflash.causal) or dflash.architecture.window)


class CompiledDFlash(TorchDFlash):
    def __init__(self, dflash: DFlash, model: CompiledBackend) -> None:
        super().__init__(dflash, model)
        shape = self._shape
        device = model.device
        self._model = model
        self._buckets = model.compiled[0].buckets
        own = [next((size for size in self._buckets if size >= self.block), self.block)]
        fused = [joined(self._weights, f"layers.{index}") for index in range(shape.layers)]
        self._stack = Stack(shape, self._weights, fused, dict(enumerate(self._cache)), own)
        self._head = Head(shape, self._weights, own)
        self._guessing = sent(np.arange(dflash.first_guess, self.block), device)

        self._states = self._cache.new_zeros(self._buckets[-1], len(self.hidden_layers), shape.hidden)
        self._rows = torch.zeros(self._buckets[-1], 3, dtype=torch.int64, device=device)
        frequencies = torch.tensor(shape.rope.frequencies, device=device)
        caches = [attention.Cache.of(both) for both in self._cache]
        take_in = compiled(_take_in)
        self._take_in = Graphs(lambda size: take_in(self, self._states, self._rows[:size], frequencies, caches), device)

    def first_calls(self) -> list[Callable[[], object]]:
        block = partial(self.denoise, range(pages_for(self.block)), 0, np.empty(0, np.float32), [0], 0)
        return [*(partial(self._take_in, size) for size in reversed(self._buckets)), block]

    def attach(self) -> None:
        self._model.show_states_to(self._watch, self._cache)

    def observe(self, pages: Sequence[int], start: int, states: Floats, following: Sequence[int]) -> Floats:
        """It has seen them already."""
        return np.empty(0, np.float32)

    @torch.no_grad()
    def denoise(
        self, pages: Sequence[int], start: int, hidden_state: Floats, noisy: Sequence[int], match: int
    ) -> Floats:
        """A slot is its likeliest tokens, and their probabilities."""
        bucket = self._stack.load([Segment(pages, block_rows(self._block_of(noisy[0]), start), [])])
        logits = self._head.logits(self._stack.run(bucket)[-1], self._guessing)
        best = logits.softmax(dim=1).topk(CANDIDATES)
        return np.stack(received([best.indices, best.values]), axis=1)

    def refine(
        self, slot: Floats, memories: Floats | None, tokens: Sequence[int], guesses: Sequence[Sequence[Guess]]
    ) -> tuple[Floats, list[dict[int, float]]]:
        [ranking] = ranking_of(slot[:1], slot[1:])
        return np.empty((len(tokens), 0), np.float32), blended(ranking, guesses)

    def copy_page(self, source: int, target: int) -> None:
        """The model does."""

    def _watch(self, segments: Sequence[Segment], states: Mapping[int, Tensor]) -> None:
        rows = [
            (row.position, own.pages[row.slot // PAGE] * PAGE + row.slot % PAGE) for own in segments for row in own.rows
        ]
        for first in range(0, len(rows), self._buckets[-1]):
            count = min(len(rows) - first, self._buckets[-1])
            size = next(size for size in self._buckets if size >= count)
            taken = [states[layer][first : first + count] for layer in self.hidden_layers]
            torch.stack(taken, dim=1, out=self._states[:count])
            padded = np.minimum(np.arange(size), count - 1)
            fill(self._rows, np.column_stack([padded, np.array(rows[first : first + count])[padded]]))
            self._take_in(size)


def _take_in(
    denoiser: TorchDFlash, states: Tensor, rows: Tensor, frequencies: Tensor, caches: Sequence[attention.Cache]
) -> None:
    sources, positions, places = rows.T
    turn = layers.turn_by(frequencies, denoiser._shape.rope.scale, positions)
    for cache, (keys, values) in zip(caches, denoiser.context(states[sources], turn), strict=True):
        attention.write(cache, places, keys, values)
