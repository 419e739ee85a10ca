"""What training adds to a parent model: the file that holds it, and the parent read with it merged in."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture, Shapes
from unmask.loading.checkpoint import Admit, Checkpoint
from unmask.storage import Floats, Table, TensorFile, as_floats, write_tensors

MAX_RANK = 1024
TABLES = ("embed.weight", "head.weight")  # which are never changed


class ChangeFormat(NamedTuple):
    name: str
    version: str
    noun: str
    command: str  # that makes such a file

    @property
    def remedy(self) -> str:
        return f"copy it again, or make a new one with `{self.command}`"

    def open(self, path: Path) -> TensorFile:
        file = TensorFile(path, self.remedy)
        if file.metadata.get("format") != self.name:
            raise UnmaskError(f"{path} is not {self.noun}; name a folder that `{self.command}` made.")
        if file.metadata.get("version") != self.version:
            raise UnmaskError(f"{path} has format version {file.metadata.get('version')}; upgrade unmask to open it.")
        return file

    def read(self, file: TensorFile, name: str, start: int = 0, stop: int | None = None) -> Floats:
        if not np.isfinite(tensor := as_floats(file.read(name, start, stop))).all():
            raise UnmaskError(f"{file.path} is damaged ({name} is not finite); {self.remedy}.")
        return tensor


@dataclass(frozen=True)
class Recipe:
    FORMAT: ClassVar[ChangeFormat]

    def shapes(self, parent: Architecture) -> Shapes:
        """Of the file's tensors. A ValueError says that the recipe does not fit the parent."""
        raise NotImplementedError

    def to_json(self) -> str:
        return json.dumps(asdict(self))


AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)


def change_shapes(parent: Architecture, rank: int | None) -> Shapes:
    """What is added to the parent's tensors: as outward @ inward to each matrix, or with no rank, whole to all."""
    shapes: Shapes = {}
    for name, shape in parent.shapes().items():
        if rank is None and name not in TABLES:
            shapes[name] = shape
        elif rank and name.startswith("layers.") and len(shape) == 2:
            inward, outward = _factors(name)
            shapes |= {inward: (rank, shape[1]), outward: (shape[0], rank)}
    return shapes


@dataclass(frozen=True)
class Changes(Generic[AnyRecipe]):
    recipe: AnyRecipe
    tensors: Mapping[str, Floats]
    legs: list[dict[str, Any]]  # what each run of training added

    def save(self, path: Path, parent: Checkpoint) -> None:
        metadata = {
            "format": self.recipe.FORMAT.name,
            "version": self.recipe.FORMAT.version,
            "parent": parent.name if "/" in parent.name else str(parent.place),
            "fingerprint": parent.fingerprint,
            "recipe": self.recipe.to_json(),
            "legs": json.dumps(self.legs),
        }
        halves = ((name, tensor.astype(np.float16)) for name, tensor in self.tensors.items())
        write_tensors(path, halves, metadata, header_bytes=(1 << 14) + 128 * len(self.tensors))

    @classmethod
    def load(cls, path: Path, parent: Checkpoint, kind: type[AnyRecipe]) -> "Changes[AnyRecipe]":
        file = kind.FORMAT.open(path)
        recipe, legs = _checked(file, parent, kind)
        return cls(recipe, {name: kind.FORMAT.read(file, name) for name in recipe.shapes(parent.architecture)}, legs)


class Changed(Checkpoint, Generic[AnyRecipe]):
    """To a backend it is an ordinary network."""

    def __init__(self, path: Path, kind: type[AnyRecipe], admit: Admit | None) -> None:
        self._changes = file = kind.FORMAT.open(path)
        source = path.parent if (path.parent / "config.json").exists() else file.metadata.get("parent", "")
        if Path(source).is_absolute() and not Path(source).exists():
            raise UnmaskError(f"{path} needs its parent, {source}, which is gone; copy the parent's files beside it.")
        self.parent = Checkpoint(source, admit=admit)
        self.recipe, _ = _checked(file, self.parent, kind)
        super().__init__(self.parent.small_files.place)
        self.files = [*self.parent.files, file]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        rows = self.parent.read(name, start, stop)
        inward, outward = _factors(name)
        if name in self._changes:
            return rows + self._change(name, start, stop)
        if inward in self._changes:
            return rows + self._change(outward, start, stop) @ self._change(inward)
        return rows

    def table(self, name: str) -> Table:
        return self.parent.table(name)

    def _change(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        return self.recipe.FORMAT.read(self._changes, name, start, stop)


def _checked(file: TensorFile, parent: Checkpoint, kind: type[AnyRecipe]) -> tuple[AnyRecipe, list[dict[str, Any]]]:
    if file.metadata.get("fingerprint") != parent.fingerprint:
        problem = f"{file.path} was made from other weights than those of {parent.name}"
        remedy = f"use its own parent, {file.metadata.get('parent')}, or run `{kind.FORMAT.command}` on these"
        raise UnmaskError(f"{problem}; {remedy}.")
    try:
        recipe = TypeAdapter(kind).validate_json(file.metadata["recipe"])
        wanted = {name: (shape, "F16") for name, shape in recipe.shapes(parent.architecture).items()}
        if {name: (file.shape(name), file.dtype(name)) for name in file} != wanted:
            raise ValueError("its tensors do not fit its recipe")
        return recipe, list(json.loads(file.metadata["legs"]))
    except ValidationError as error:
        raise UnmaskError(f"{file.path} is damaged (its recipe is invalid); {kind.FORMAT.remedy}.") from error
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise UnmaskError(f"{file.path} is damaged ({error!s:.100}); {kind.FORMAT.remedy}.") from error


def _factors(name: str) -> tuple[str, str]:
    return name.replace(".weight", ".inward.weight"), name.replace(".weight", ".outward.weight")
