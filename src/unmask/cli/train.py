from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from unmask.cli import options, training
from unmask.errors import UnmaskError
from unmask.loading import hub
from unmask.loading.changes import Changes
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import FILE_NAME, DenoiserWeights, trained_folder
from unmask.loading.tuned import TuningRecipe, find_tuned, tuned_folder

_RANK = 16


def train(
    command: Context,
    model: training.ModelArgument,
    draft_model: Annotated[
        str | None, Option(metavar="MODEL", help="A small model to tune, instead of making a denoiser.")
    ] = None,
    prompts: training.PromptsOption = None,
    conversations: training.ConversationsOption = None,
    minutes: training.MinutesOption = 90,
    steps: training.StepsOption = None,
    accumulate: training.AccumulateOption = 1,
    start: Annotated[
        str | None, Option("--from", metavar="NAME_OR_FOLDER", help="An earlier result to improve, on fresh text.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="If left out, where `serve` finds it.")] = None,
    overwrite: training.OverwriteOption = False,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Make a denoiser, or tune a draft model, on a model's own answers. Run it again to resume."""
    session = training.Session(command)
    if draft_model:
        if _tune(session, draft_model, start, out):
            named = f" --draft-model {out}" if out else ""
            print(f"Use it with: unmask serve --model {model}{named}")
    elif _train_denoiser(session, start, out):
        named = f" --denoiser {out}" if out else ""
        print(f"Use it with: unmask serve --model {model}{named}")


def _train_denoiser(session: training.Session, start: str | None, out: Path | None) -> bool:
    checkpoint = session.runtime.checkpoint
    earlier = hub.single_file(start, FILE_NAME) if start else None
    start_weights = DenoiserWeights.load(earlier, checkpoint) if earlier else None

    from unmask.training.denoiser.objective import Drafting

    folder = out or trained_folder(checkpoint.fingerprint)
    return bool(session.run(Drafting(session.runtime, start_weights), folder, earlier))


def _tune(session: training.Session, draft_model: str, start: str | None, out: Path | None) -> bool:
    if draft_model == "none" or find_tuned(draft_model):
        raise UnmaskError(f"--draft-model names the small model to tune, not {draft_model}; to go on, use --from.")
    earlier = find_tuned(start) if start else None
    if start and not earlier:
        raise UnmaskError(f"{start} holds no tuned draft model; give --from a folder that this command made.")
    teacher = session.runtime.checkpoint
    parent = Checkpoint(draft_model)

    from unmask.training.draft_model.objective import Tuning
    from unmask.training.student import unchanged

    recipe = TuningRecipe(_RANK, teacher.name, teacher.config.architecture)
    changes = Changes.load(earlier, parent, TuningRecipe) if earlier else unchanged(recipe, parent)
    tuning = Tuning(session.runtime, parent, replace(changes, recipe=replace(recipe, rank=changes.recipe.rank)))
    return bool(session.run(tuning, out or tuned_folder(teacher), earlier))
