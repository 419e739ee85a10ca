"""Whether a model fits in memory, in which type of weights, and with how much KV cache."""

import math
from dataclasses import dataclass, replace

from unmask.backends.interface import PAGE, bytes_per_page, min_cache_bytes
from unmask.backends.native.packed_model import packed_bytes
from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture
from unmask.loading.dflash import DFlash
from unmask.loading.download import SMALL_MODEL
from unmask.progress import gigabytes

_PROGRAM_BYTES = 200_000_000
_MIN_CONTEXT = 512


@dataclass(frozen=True)
class Footprint:
    """What a model, and its DFlash denoiser if it has one, take with one type of weights."""

    weights: str
    fixed: int  # the weights, the program, room for a pass, and one text's windows and states
    denoiser: int  # its weights' share of that
    per_token: int

    @classmethod
    def of(cls, architecture: Architecture, weights: str, native: bool, dflash: DFlash | None) -> "Footprint":
        element = 4 if weights == "float32" else 2
        # Only the torch backend holds the embedding tables. The models that transformers runs share it with the head.
        table = 0 if architecture.transformers_class else sum(map(math.prod, architecture.table_shapes().values()))
        size = packed_bytes(architecture, weights) if native else element * (architecture.weight_count + table)
        denoiser = 0
        per_token = bytes_per_page(architecture, element) // PAGE
        if dflash:
            body = replace(dflash.architecture, vocabulary=0)  # it borrows the model's embedding and head
            fuse = dflash.finer_weight_count
            cached = body.cached_per_token + body.windowed_per_token  # its windows keep every page
            if native:  # which keeps a second copy of the keys' and values' weights, and neither that nor fuse in int4
                finer = fuse + cached * body.hidden
                denoiser = packed_bytes(body, weights) + finer * (4 if weights == "float32" else 1)
            else:
                denoiser = element * (body.weight_count + fuse)
            size += denoiser
            per_token += element * cached
        fixed = size + size // 8 + _PROGRAM_BYTES + min_cache_bytes(architecture, element)
        return cls(weights, fixed, denoiser, per_token)

    def needs(self) -> int:
        return self.fixed + _MIN_CONTEXT * self.per_token

    def cache_bytes(self, memory: int, asked_slots: int = 0, share: float = 1.0) -> int:
        """A share of a quarter of the memory, or what was asked for if that is more, as far as the weights leave it."""
        wanted = max(share * (memory // 4), asked_slots * self.per_token)
        return int(min(wanted, share * (memory - self.fixed)))


def fitting(choices: list[Footprint], asked: str | None, memory: int, place: str) -> Footprint:
    """Of `choices`, largest first, the one asked for. Otherwise the first that leaves a quarter of the memory free."""
    smallest = choices[-1]
    if asked:
        chosen = next(choice for choice in choices if choice.weights == asked)
    else:
        chosen = next((choice for choice in choices if max(choice.needs(), choice.fixed * 4 // 3) <= memory), smallest)
    if chosen.needs() <= memory:
        return chosen
    if smallest.needs() <= memory:
        remedy = f"use {smallest.weights} weights"
    else:
        remedy = "name no denoiser" if chosen.denoiser else f"choose a smaller model, such as {SMALL_MODEL}"
    beside = " and its denoiser" if chosen.denoiser else ""
    raise UnmaskError(
        f"This model needs {gigabytes(chosen.needs())} with {chosen.weights} weights{beside}, "
        f"and {place} has {gigabytes(memory)}; {remedy}."
    )
