import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from unmask.backends.choose import require_torch
from unmask.checkpoint import hub
from unmask.checkpoint.denoiser import FILE_NAME, DenoiserWeights, trained_folder
from unmask.cli import options
from unmask.errors import UnmaskError
from unmask.training.prompts import read_prompts


def train(
    command: Context,
    model: Annotated[str, Argument(help="A model on the hub, or a folder.")],
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="JSON Lines or text. If left out, the model writes its own.")
    ] = None,
    minutes: Annotated[float, Option(help="The time budget, for writing and training together.")] = 90,
    start: Annotated[
        str | None, Option("--from", metavar="NAME_OR_FOLDER", help="A denoiser to improve, on fresh text.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="If left out, where `serve` finds it.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a denoiser that is already there.")] = False,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Make a denoiser from a model's own answers. Run it again to resume."""
    if not 0 < minutes < math.inf:
        raise UnmaskError("The time budget is not a positive number; correct --minutes.")
    require_torch("Training")
    questions = read_prompts(prompts) if prompts else None
    runtime = options.open_runtime(command, denoiser="none")
    options.say(runtime.describe()[0])
    folder = out or trained_folder(runtime.checkpoint)
    earlier = hub.single_file(start, FILE_NAME) if start else None
    start_weights = DenoiserWeights.load(earlier, runtime.checkpoint) if earlier else None
    in_place = earlier is not None and earlier.resolve() == (folder / FILE_NAME).resolve()

    from unmask.training.run import Run

    leg = Run(runtime, folder, 60 * minutes, questions, start_weights).complete(overwrite or in_place)
    if leg["tokens_per_pass"] is None:
        print("Held-out tokens per pass are unknown: every held-out answer looped or was empty.")
    else:
        print(
            f"Held-out tokens per pass: {leg['tokens_per_pass']}, against {leg['context_alone']} "
            f"from the context alone ({leg['held_out_answers']} answers)."
        )
    print(f"Saved {folder / FILE_NAME}. Use it with: unmask serve --model {model}{f' --denoiser {out}' if out else ''}")
