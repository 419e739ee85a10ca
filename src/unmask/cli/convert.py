from pathlib import Path
from typing import Annotated

from typer import Context, Option

from unmask.cli import options, training
from unmask.errors import UnmaskError
from unmask.loading.changes import MAX_RANK, Changes
from unmask.loading.converted import FILE_NAME, MAX_BLOCK, ConversionRecipe, find_converted

_BLOCK = 8
_RANK = 12


def convert(
    command: Context,
    model: training.ModelArgument,
    out: Annotated[Path, Option(metavar="FOLDER", help="Where the converted model goes.")],
    prompts: training.PromptsOption = None,
    conversations: training.ConversationsOption = None,
    minutes: training.MinutesOption = 90,
    steps: training.StepsOption = None,
    accumulate: training.AccumulateOption = 1,
    block: Annotated[int | None, Option(min=2, max=MAX_BLOCK, help=f"Places in a block; {_BLOCK} if left out.")] = None,
    rank: Annotated[int | None, Option(min=1, max=MAX_RANK, help=f"Of the adapters; {_RANK} if left out.")] = None,
    all_weights: Annotated[bool, Option("--all-weights", help="Train the layers whole, not adapters.")] = False,
    start: Annotated[
        str | None, Option("--from", metavar="NAME_OR_FOLDER", help="A conversion of this model to improve.")
    ] = None,
    overwrite: training.OverwriteOption = False,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Turn an ordinary model into a block diffusion model. Run it again to resume."""
    earlier = find_converted(start) if start else None
    if start and not earlier:
        raise UnmaskError(f"{start} holds no {FILE_NAME}; give --from a folder that `unmask convert` made.")
    if start and (block or rank or all_weights):
        raise UnmaskError("--from keeps the earlier run's recipe; leave out --block, --rank and --all-weights.")
    if rank and all_weights:
        raise UnmaskError("--all-weights trains no adapters; leave --rank out.")
    if (out / "config.json").exists() and not (out / FILE_NAME).exists():
        raise UnmaskError(f"{out} holds a model, which the converted one would hide; give --out another folder.")
    session = training.Session(command)
    parent = session.runtime.checkpoint

    from unmask.training.conversion.objective import Conversion
    from unmask.training.student import unchanged

    recipe = ConversionRecipe(
        block or _BLOCK, None if all_weights else rank or _RANK, min(parent.end_tokens, default=0)
    )
    changes = Changes.load(earlier, parent, ConversionRecipe) if earlier else unchanged(recipe, parent)
    if session.run(Conversion(session.runtime, changes), out, earlier):
        print(f"Use it with: unmask serve --model {out}")
