"""A converted model: the file of changes that `unmask convert` writes, and its parent read with them merged in."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError, with_config

from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture, Diffusion, Shapes
from unmask.loading import hub
from unmask.loading.checkpoint import Admit, Checkpoint
from unmask.storage import Floats, Table, TensorFile, as_floats, write_tensors

FORMAT_VERSION = "1"
FILE_NAME = "converted.safetensors"
MAX_BLOCK = 64
MAX_RANK = 1024
_FORMAT = "unmask-converted"
_BUNDLED = Path(__file__).parent.parent / "assets" / "models"
_REMEDY = "copy it again, or make a new one with `unmask convert`"
_TABLES = ("embed.weight", "head.weight")


@with_config(extra="forbid", strict=True)
@dataclass(frozen=True)
class ConversionRecipe:
    block: Annotated[int, Field(ge=2, le=MAX_BLOCK)]
    rank: PositiveInt | None  # None if the layers' weights were trained whole
    opening: NonNegativeInt  # the token before a text that is read as one block

    def shapes(self, parent: Architecture) -> Shapes:
        """The mask's embedding, and what is added to the parent's tensors: whole, or as outward @ inward."""
        shapes: Shapes = {"mask": (parent.hidden,)}
        for name, shape in parent.shapes().items():
            if self.rank is None and name not in _TABLES:
                shapes[name] = shape
            elif self.rank and name.startswith("layers.") and len(shape) == 2:
                inward, outward = _factors(name)
                shapes |= {inward: (self.rank, shape[1]), outward: (shape[0], self.rank)}
        return shapes

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Changes:
    recipe: ConversionRecipe
    tensors: Mapping[str, Floats]
    legs: list[dict[str, Any]]  # what each run of training added

    def save(self, path: Path, parent: Checkpoint) -> None:
        metadata = {
            "format": _FORMAT,
            "version": FORMAT_VERSION,
            "parent": parent.name if "/" in parent.name else str(parent.place),
            "fingerprint": parent.fingerprint,
            "recipe": self.recipe.to_json(),
            "legs": json.dumps(self.legs),
        }
        halves = ((name, tensor.astype(np.float16)) for name, tensor in self.tensors.items())
        write_tensors(path, halves, metadata, header_bytes=(1 << 14) + 128 * len(self.tensors))

    @classmethod
    def load(cls, path: Path, parent: Checkpoint) -> "Changes":
        file = _open(path)
        recipe, legs = _checked(file, parent)
        return cls(recipe, {name: _read(file, name) for name in recipe.shapes(parent.architecture)}, legs)


class Converted(Checkpoint):
    """To a backend it is an ordinary network, whose vocabulary has one more token: the mask."""

    def __init__(self, path: Path, admit: Admit | None = None) -> None:
        self._changes = file = _open(path)
        source = path.parent if (path.parent / "config.json").exists() else file.metadata.get("parent", "")
        if Path(source).is_absolute() and not Path(source).exists():
            raise UnmaskError(f"{path} needs its parent, {source}, which is gone; copy the parent's files beside it.")
        self._parent = parent = Checkpoint(source, admit=admit)
        recipe, _ = _checked(file, parent)
        super().__init__(parent.small_files.place)
        self.name = path.parent.resolve().name
        self.files = [*parent.files, file]
        self.fingerprint = f"{parent.fingerprint}-converted"
        self._mask = mask = parent.architecture.vocabulary
        nature = Diffusion("converted", "causal", mask, recipe.block, shifted=True, opening=recipe.opening)
        self.architecture = replace(parent.architecture, vocabulary=mask + 1, diffusion=nature)

    @property
    def tied(self) -> bool:
        return False

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        rows = self._parent.read(name, start, stop)
        if name in _TABLES:
            return np.vstack([rows, self._mask_row(name)]) if start <= self._mask < (stop or math.inf) else rows
        inward, outward = _factors(name)
        if name in self._changes:
            return rows + _read(self._changes, name, start, stop)
        if inward in self._changes:
            return rows + _read(self._changes, outward, start, stop) @ _read(self._changes, inward)
        return rows

    def table(self, name: str) -> Table:
        return _LongerTable(self._parent.table(name), self._mask, self._mask_row(name))

    def _mask_row(self, name: str) -> Floats:
        """In the head it is an average of others, whose logit can never be the largest."""
        return _read(self._changes, "mask") if name == "embed.weight" else self._parent.read(name, 0, 4096).mean(axis=0)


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


def _open(path: Path) -> TensorFile:
    file = TensorFile(path, _REMEDY)
    if file.metadata.get("format") != _FORMAT:
        raise UnmaskError(f"{path} is not a converted model; name a folder that `unmask convert` made.")
    if file.metadata.get("version") != FORMAT_VERSION:
        raise UnmaskError(f"{path} has format version {file.metadata.get('version')}; upgrade unmask to open it.")
    return file


def _checked(file: TensorFile, parent: Checkpoint) -> tuple[ConversionRecipe, list[dict[str, Any]]]:
    if file.metadata.get("fingerprint") != parent.fingerprint:
        problem = f"{file.path} was made from other weights than those of {parent.name}"
        raise UnmaskError(f"{problem}; use its own parent, {file.metadata.get('parent')}, or convert these.")
    try:
        recipe = TypeAdapter(ConversionRecipe).validate_json(file.metadata["recipe"])
        if recipe.opening >= parent.architecture.vocabulary:
            raise ValueError("it names a token that its parent lacks")
        wanted = {name: (shape, "F16") for name, shape in recipe.shapes(parent.architecture).items()}
        if {name: (file.shape(name), file.dtype(name)) for name in file} != wanted:
            raise ValueError("its tensors do not fit its recipe")
        return recipe, list(json.loads(file.metadata["legs"]))
    except ValidationError as error:
        raise UnmaskError(f"{file.path} is damaged (its recipe is invalid); {_REMEDY}.") from error
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise UnmaskError(f"{file.path} is damaged ({error!s:.100}); {_REMEDY}.") from error


def _read(file: TensorFile, name: str, start: int = 0, stop: int | None = None) -> Floats:
    if not np.isfinite(tensor := as_floats(file.read(name, start, stop))).all():
        raise UnmaskError(f"{file.path} is damaged ({name} is not finite); {_REMEDY}.")
    return tensor


def _factors(name: str) -> tuple[str, str]:
    return name.replace(".weight", ".inward.weight"), name.replace(".weight", ".outward.weight")
