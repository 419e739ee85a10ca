"""Whether a model fits in memory, in which type of weights, and with how much KV cache."""

from dataclasses import dataclass

from unmask.backends.native.packed_model import packed_bytes
from unmask.checkpoint import Architecture
from unmask.errors import UnmaskError

_PROGRAM_BYTES = 200_000_000
_LEAST_CONTEXT = 512


@dataclass(frozen=True)
class Footprint:
    """What a model takes with one type of weights."""

    weights: str
    fixed: int  # the weights, the program, and room for a pass
    element: int  # bytes of a cached number
    per_token: int

    @classmethod
    def of(cls, architecture: Architecture, weights: str, native: bool) -> "Footprint":
        element = 4 if weights == "float32" else 2
        # Only the torch backend holds the embedding table. The models that transformers runs share it with the head.
        table = 0 if architecture.transformers_class else architecture.vocabulary * architecture.hidden
        size = packed_bytes(architecture, weights) if native else element * (architecture.weight_count + table)
        fixed = size + size // 8 + _PROGRAM_BYTES
        return cls(weights, fixed, element, element * architecture.cached_per_token)

    def needs(self) -> int:
        return self.fixed + _LEAST_CONTEXT * self.per_token

    def cache_bytes(self, memory: int) -> int:
        """A quarter of the memory, as far as the weights leave it."""
        return min(memory // 4, memory - self.fixed)


def fitting(choices: list[Footprint], asked: str | None, memory: int, place: str) -> Footprint:
    """Of `choices`, largest first, the one asked for. Otherwise the first that leaves a quarter of the memory free."""
    smallest = choices[-1]
    if asked:
        chosen = next(choice for choice in choices if choice.weights == asked)
    else:
        chosen = next((choice for choice in choices if max(choice.needs(), choice.fixed * 4 // 3) <= memory), smallest)
    if chosen.needs() <= memory:
        return chosen
    remedy = f"use {smallest.weights} weights" if smallest.needs() <= memory else "choose a smaller model"
    raise UnmaskError(
        f"This model needs {gigabytes(chosen.needs())} with {chosen.weights} weights, "
        f"and {place} has {gigabytes(memory)}; {remedy}."
    )


def gigabytes(size: int) -> str:
    return f"{size / 2**30:.1f} GB"
