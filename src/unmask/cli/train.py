from pathlib import Path
from typing import Annotated

from typer import Context, Option

from unmask.cli import options, training
from unmask.loading import hub
from unmask.loading.denoiser import FILE_NAME, DenoiserWeights, trained_folder


def train(
    command: Context,
    model: training.ModelArgument,
    prompts: training.PromptsOption = None,
    conversations: training.ConversationsOption = None,
    minutes: training.MinutesOption = 90,
    steps: training.StepsOption = None,
    accumulate: training.AccumulateOption = 1,
    start: Annotated[
        str | None, Option("--from", metavar="NAME_OR_FOLDER", help="A denoiser to improve, on fresh text.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="If left out, where `serve` finds it.")] = None,
    overwrite: training.OverwriteOption = False,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Make a denoiser from a model's own answers. Run it again to resume."""
    session = training.Session(command)
    checkpoint = session.runtime.checkpoint
    folder = out or trained_folder(checkpoint)
    earlier = hub.single_file(start, FILE_NAME) if start else None
    start_weights = DenoiserWeights.load(earlier, checkpoint) if earlier else None

    from unmask.training.denoiser.objective import Drafting

    if session.run(Drafting(session.runtime, start_weights), folder, earlier):
        named = f" --denoiser {out}" if out else ""
        print(f"Saved {folder / FILE_NAME}. Use it with: unmask serve --model {model}{named}")
