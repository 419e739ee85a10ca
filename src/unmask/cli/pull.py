from typing import Annotated

from typer import Argument, Context, Option

from unmask.cli import options
from unmask.frontend.runtime import Options
from unmask.library import install
from unmask.progress import gigabytes, say
from unmask.request import parse


def pull(
    command: Context,
    model: Annotated[str, Argument(help="A name of the catalogue or the hub, REPO:QUANT, a GGUF file or a folder.")],
    revision: options.RevisionOption = None,
    name: Annotated[str | None, Option(help="What to call it, in place of its own name.")] = None,
    variant: options.VariantOption = None,
    draft_model: options.DraftModelOption = None,
    denoiser: options.DenoiserOption = None,
    weights: options.WeightsOption = None,
    context: options.ContextOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Add a model to the library, or update it.

    It is downloaded and packed, with its drafter. Its variant, drafter, weights and context are kept with it.

    \b
      unmask pull smollm2:360m
      unmask pull HuggingFaceTB/SmolLM2-1.7B-Instruct --draft-model HuggingFaceTB/SmolLM2-135M-Instruct
      unmask pull ~/models/model-Q4_K_M.gguf --name mine
    """
    record = install.pull(model, parse(Options, options.given(command, Options)), revision, name)
    if record.card.note:
        say(record.card.note)
    print(f"{record.name} is ready, and takes {gigabytes(record.disk_bytes())}. Try it with: unmask run {record.name}")
