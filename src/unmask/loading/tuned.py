"""A tuned draft model: a small model, with the changes that make it write more like one large model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, with_config

from unmask import system
from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture, Shapes
from unmask.loading import hub
from unmask.loading.changes import MAX_RANK, Changed, ChangeFormat, Recipe, change_shapes
from unmask.loading.checkpoint import Admit, Checkpoint

FILE_NAME = "draft.safetensors"
_BUNDLED = Path(__file__).parent.parent / "assets" / "drafts"


@with_config(extra="forbid", strict=True)
@dataclass(frozen=True)
class TuningRecipe(Recipe):
    FORMAT = ChangeFormat("unmask-tuned-draft", "1", "a tuned draft model", "unmask train --draft-model")

    rank: Annotated[int, Field(ge=1, le=MAX_RANK)]
    teacher: str  # the large model's name
    # Its `architectures` value. A fine-tune or a rounded copy writes much as it does, and so gets the same drafts.
    family: str

    def shapes(self, parent: Architecture) -> Shapes:
        return change_shapes(parent, self.rank)


class TunedDraft(Changed[TuningRecipe]):
    def __init__(self, path: Path, target: Checkpoint, admit: Admit | None = None) -> None:
        super().__init__(path, TuningRecipe, admit)
        teacher = self.recipe.teacher
        if self.recipe.family != target.config.architecture:
            raise UnmaskError(f"{path} was tuned for {teacher:.200}, not for {target.name}; name another draft model.")
        self.name = self.parent.name  # whose files it uses
        self.fingerprint = f"{self.parent.fingerprint}-tuned"
        self.original_fingerprint = self.parent.original_fingerprint  # its states hardly move, so denoisers still fit


def title_of(draft: Checkpoint) -> str:
    return f"{draft.name}, tuned for {draft.recipe.teacher}" if isinstance(draft, TunedDraft) else draft.name


def tuned_folder(target: Checkpoint) -> Path:
    """Where `unmask train` puts a model's tuned draft model, unless it is told otherwise."""
    return system.home() / "drafts" / target.fingerprint


def find_tuned(source: str | Path) -> Path | None:
    """The file in a folder that `unmask train` made."""
    path = Path(source).expanduser() / FILE_NAME
    return path if hub.is_folder(source) and path.exists() else None


def default_draft_model(target: Checkpoint) -> str | Path | None:
    """The user's own for this model; else its family's, tuned if such a one is bundled."""
    if find_tuned(own := tuned_folder(target)):
        return own
    wanted = (target.draft_model, target.config.architecture)
    for path in sorted(_BUNDLED.glob(f"*/{FILE_NAME}")):
        metadata = TuningRecipe.FORMAT.open(path).metadata
        if (metadata["parent"], json.loads(metadata["recipe"])["family"]) == wanted:
            return path.parent
    return target.draft_model


def open_draft_model(source: str | Path, target: Checkpoint, admit: Admit | None = None) -> Checkpoint:
    """Whatever `--draft-model` can name."""
    path = find_tuned(source)
    return TunedDraft(path, target, admit) if path else Checkpoint(source, admit=admit)
