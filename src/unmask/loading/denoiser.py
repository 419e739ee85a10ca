"""A block denoiser's file: its recipe, the model that it fits, and its int8 weights."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError, with_config

from unmask import system
from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture, LayerSpec, Rope, Shapes
from unmask.families.rope import base_frequencies
from unmask.loading import dflash, hub
from unmask.loading.checkpoint import Checkpoint
from unmask.storage import Floats, TensorFile, write_tensors

FORMAT_VERSION = "1"
FILE_NAME = "denoiser.safetensors"
_FORMAT = "unmask-denoiser"
_BUNDLED = Path(__file__).parent.parent / "assets" / "denoisers"
_REMEDY = "copy it again, or make a new one with `unmask train`"

GUESSES = 3  # that the refinement head may copy
# A match's length, as the row of an embedding table. Row 0 means that there is no match.
LENGTH_CLASS = (0, 1, 2, 3, 4, 5, 5, *[6] * 3, *[7] * 6, *[8] * 17)
LENGTH_CLASSES = 9
# The gate chooses between copying each guess, a token of the shortlist, and a token that it cannot name.
FROM_SHORTLIST = GUESSES
UNNAMED = GUESSES + 1
GATES = GUESSES + 2

_Size = Annotated[int, Field(ge=1, le=1 << 16)]
_Layers = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, alias="taps")]  # the file format's name for them


@with_config(extra="forbid", strict=True)
@dataclass(frozen=True)
class DenoiserRecipe:
    hidden_layers: _Layers  # the model's layers that it reads
    width: _Size = 384
    layers: _Size = 2
    mlp: _Size = 768
    refinements: _Size = 2
    refinement_mlp: _Size = 1024
    block: _Size = 6
    window: _Size = 384  # how far back it looks: no further than it was trained to

    @property
    def body(self) -> Architecture:
        heads = max(1, self.width // 64)
        head_dim = self.width // heads
        rope = Rope(tuple(base_frequencies(10000, head_dim).tolist()))
        specs = (LayerSpec(self.mlp, qk_norm=True),) * self.layers
        return Architecture(0, self.width, specs, heads, heads, head_dim, 1e-6, rope, context=0)

    def shapes(self, hidden: int) -> Shapes:
        """The tensors of a denoiser for a model that is `hidden` wide. Those named `.weight` are trained by Muon."""
        width = self.width
        inputs = len(self.hidden_layers) + 1
        body = {name: shape for name, shape in self.body.shapes().items() if name.startswith("layers.")}
        shapes: Shapes = {
            # Each layer's and the embedding's channels are centred and scaled on the way in.
            "input.mean": (inputs, hidden),
            "input.scale": (inputs, hidden),
            "embed.weight": (width, hidden),
            "gist.weight": (width, inputs * hidden),
            "gist_norm.weight": (width,),
            "context.weight": (self.layers * 2 * width, width),
            "block.slots": (self.block, width),
            "block.match": (LENGTH_CLASSES, width),
            "block.trust": (LENGTH_CLASSES, width),
            **body,
            "path.weight": (width, 3 * width),
            "guess.length": (GUESSES * LENGTH_CLASSES, width),
            "guess.chance": (GUESSES, width),
            "norm.weight": (width,),
            "gate.weight": (width, width),
            "gate.choices": (GATES, width),
            "output.weight": (hidden, width),
        }
        for index in range(self.refinements):
            shapes |= {
                f"refine.{index}.mlp_norm.weight": (width,),
                f"refine.{index}.gate.weight": (self.refinement_mlp, width),
                f"refine.{index}.up.weight": (self.refinement_mlp, width),
                f"refine.{index}.down.weight": (width, self.refinement_mlp),
            }
        return shapes

    @classmethod
    def from_json(cls, text: str) -> "DenoiserRecipe":
        return TypeAdapter(cls).validate_json(text)

    def to_json(self) -> str:
        """Training checkpoints compare this very text."""
        return json.dumps(TypeAdapter(DenoiserRecipe).dump_python(self, by_alias=True))


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return name.endswith(".weight") and len(shape) == 2


@dataclass(frozen=True)
class DenoiserWeights:
    recipe: DenoiserRecipe
    tensors: Mapping[str, Floats]
    shortlist: NDArray[np.int32]  # the tokens that it can name without copying them
    legs: list[dict[str, Any]]  # what each run of training added

    def save(self, path: Path, checkpoint: Checkpoint) -> None:
        metadata = {
            "format": _FORMAT,
            "version": FORMAT_VERSION,
            "model": checkpoint.name,
            "fingerprint": checkpoint.fingerprint,
            "recipe": self.recipe.to_json(),
            "legs": json.dumps(self.legs),
        }
        write_tensors(path, self._quantised(), metadata)

    def _quantised(self) -> Iterator[tuple[str, NDArray[Any]]]:
        yield "shortlist", self.shortlist
        for name, tensor in self.tensors.items():
            if is_matrix(name, tensor.shape):
                scales = np.maximum(np.abs(tensor).max(axis=1), np.float32(1e-20)) / 127
                yield f"{name}.scales", scales
                yield name, np.rint(tensor / scales[:, None]).astype(np.int8)
            else:
                yield name, tensor

    @classmethod
    def load(cls, path: Path, checkpoint: Checkpoint) -> "DenoiserWeights":
        file = TensorFile(path, _REMEDY)
        if file.metadata.get("format") != _FORMAT:
            raise UnmaskError(f"{path} is not a denoiser; name one that `unmask train` made.")
        if file.metadata.get("version") != FORMAT_VERSION:
            raise UnmaskError(f"{path} has format version {file.metadata.get('version')}; upgrade unmask to open it.")
        if file.metadata.get("fingerprint") not in (checkpoint.fingerprint, checkpoint.original_fingerprint):
            raise UnmaskError(
                f"The denoiser {path} was made for another model, {file.metadata.get('model')}, not for these weights "
                f"of {checkpoint.name}; make one for them with `unmask train`."
            )
        try:
            return cls._read(file, checkpoint.architecture)
        except ValidationError as error:
            raise UnmaskError(f"The denoiser {path} is damaged (its recipe is invalid); {_REMEDY}.") from error
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UnmaskError(f"The denoiser {path} is damaged ({error}); {_REMEDY}.") from error

    @classmethod
    def _read(cls, file: TensorFile, model: Architecture) -> "DenoiserWeights":
        recipe = DenoiserRecipe.from_json(file.metadata["recipe"])
        shortlist = file.read("shortlist").astype(np.int32)
        if max(recipe.hidden_layers) >= model.layers or not 0 <= shortlist.min() <= shortlist.max() < model.vocabulary:
            raise ValueError("it names a layer or a token that the model lacks")
        tensors = {}
        for name, shape in recipe.shapes(model.hidden).items():
            tensors[name] = file.read(name).astype(np.float32)
            if is_matrix(name, shape):
                tensors[name] *= file.read(f"{name}.scales")[:, None]
            if tensors[name].shape != shape or not np.isfinite(tensors[name]).all():
                raise ValueError(f"{name} is misshapen or not finite")
        return cls(recipe, tensors, shortlist, list(json.loads(file.metadata["legs"])))


def trained_folder(fingerprint: str) -> Path:
    """Where `unmask train` puts that model's denoiser, unless it is told otherwise."""
    return system.home() / "denoisers" / fingerprint


def find_denoiser(checkpoint: Checkpoint, source: str | Path | None = None) -> Path | None:
    """The named one; else the user's own for this model; else a bundled one. The name "none" means no denoiser.

    The answer is a file of our own format, or a DFlash checkpoint's folder.
    """
    diffusion = checkpoint.architecture.diffusion
    can_verify = diffusion is None or diffusion.autoregressive
    if source == "none" or (source is None and not can_verify):
        return None
    if not can_verify:
        raise UnmaskError(f"{checkpoint.name} is a diffusion model, which cannot check a denoiser's drafts; name none.")
    if source is not None:
        path = hub.single_file(source, FILE_NAME, "config.json")
        if path.name not in ("config.json", "model.safetensors") or not path.with_name("config.json").exists():
            return path
        on_hub = not Path(source).expanduser().exists()
        return dflash.DFlash(path.parent, checkpoint, str(source) if on_hub else None).folder
    wanted = checkpoint.original_fingerprint
    for fingerprint in (checkpoint.fingerprint, wanted):
        if (trained := trained_folder(fingerprint) / FILE_NAME).exists():
            return trained
    bundled = sorted(_BUNDLED.glob(f"*/{FILE_NAME}"))
    return next((path for path in bundled if TensorFile(path).metadata.get("fingerprint") == wanted), None)
