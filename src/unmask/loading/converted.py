"""A converted model: what `unmask convert` adds to its parent, and the diffusion model that the two make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, with_config

from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture, Diffusion, Shapes
from unmask.loading import hub
from unmask.loading.changes import TABLES, Changed, ChangeFormat, Recipe, change_shapes
from unmask.loading.checkpoint import Admit, Checkpoint
from unmask.storage import Floats, Table

FILE_NAME = "converted.safetensors"
MAX_BLOCK = 64
_BUNDLED = Path(__file__).parent.parent / "assets" / "models"


@with_config(extra="forbid", strict=True)
@dataclass(frozen=True)
class ConversionRecipe(Recipe):
    FORMAT = ChangeFormat("unmask-converted", "1", "a converted model", "unmask convert")

    block: Annotated[int, Field(ge=2, le=MAX_BLOCK)]
    rank: PositiveInt | None  # None if the layers' weights were trained whole
    opening: NonNegativeInt  # the token before a text that is read as one block

    def shapes(self, parent: Architecture) -> Shapes:
        if self.opening >= parent.vocabulary:
            raise ValueError("it names a token that its parent lacks")
        return {"mask": (parent.hidden,), **change_shapes(parent, self.rank)}


class Converted(Changed[ConversionRecipe]):
    """Its vocabulary has one more token than its parent's: the mask."""

    def __init__(self, path: Path, admit: Admit | None = None) -> None:
        super().__init__(path, ConversionRecipe, admit)
        self.name = path.parent.resolve().name
        self.fingerprint = f"{self.parent.fingerprint}-converted"
        self._mask = mask = self.parent.architecture.vocabulary
        nature = Diffusion("converted", "causal", mask, self.recipe.block, shifted=True, opening=self.recipe.opening)
        self.architecture = replace(self.parent.architecture, vocabulary=mask + 1, diffusion=nature)

    @property
    def tied(self) -> bool:
        return False

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        rows = super().read(name, start, stop)
        has_mask = name in TABLES and start <= self._mask < (stop or math.inf)
        return np.vstack([rows, self._mask_row(name)]) if has_mask else rows

    def table(self, name: str) -> Table:
        return _LongerTable(super().table(name), self._mask, self._mask_row(name))

    def _mask_row(self, name: str) -> Floats:
        """In the head it is an average of others, whose logit can never be the largest."""
        return self._change("mask") if name == "embed.weight" else self.parent.read(name, 0, 4096).mean(axis=0)


class _LongerTable(Table):
    def __init__(self, table: Table, length: int, last: Floats) -> None:
        self._table = table
        self._length = length
        self._last = last

    def __getitem__(self, rows: Sequence[int]) -> Floats:
        last = np.equal(rows, self._length)
        found = self._table[np.where(last, 0, rows).tolist()]
        found[last] = self._last
        return found


def find_converted(source: str | Path) -> Path | None:
    """The file in a folder that `unmask convert` made, or that of a bundled model."""
    if hub.is_folder(source):
        path = Path(source).expanduser() / FILE_NAME
        return path if path.exists() else None
    return next((path for path in _BUNDLED.glob(f"*/{FILE_NAME}") if path.parent.name == source), None)


def open_checkpoint(source: str | Path, variant: str | None = None, admit: Admit | None = None) -> Checkpoint:
    """Whatever `--model` can name."""
    if not (path := find_converted(source)):
        return Checkpoint(source, variant, admit)
    if variant:
        raise UnmaskError(f"{source} has no variants; leave --variant out.")
    return Converted(path, admit)
