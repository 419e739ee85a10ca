"""Options that several commands share."""

from typing import Annotated, Any

from typer import Context, Option

from unmask.backends.choose import BackendName, WeightType
from unmask.decoding.choose import Decoding
from unmask.frontend.runtime import Options, Runtime
from unmask.request import Fields, parse

ModelOption = Annotated[str, Option(metavar="NAME_OR_FOLDER", help="A model on the hub, or a folder.")]
DecodingOption = Annotated[Decoding, Option(help="auto picks the fastest that the model supports.")]
DenoiserOption = Annotated[
    str | None,
    Option(metavar="NAME_OR_FOLDER", help="Found by itself if left out; 'none' guesses from the text so far alone."),
]
DraftModelOption = Annotated[
    str | None,
    Option(
        metavar="NAME_OR_FOLDER", help="A small model that drafts for this one, or 'none'. The default model has one."
    ),
]
WeightsOption = Annotated[
    WeightType | None, Option(help="On a CPU int8, or int4 if that would not fit; on a GPU bfloat16.")
]
VariantOption = Annotated[
    str | None, Option(metavar="mdlm|bd3lm|2.0|2.1", help="Which Tiny-A2D or LLaDA2 this is, if its name does not say.")
]
BackendOption = Annotated[BackendName, Option(help="auto picks torch if there is a CUDA GPU, else native.")]
DeviceOption = Annotated[str | None, Option(help="cpu, or a PyTorch device such as cuda:1.")]
ThreadsOption = Annotated[int | None, Option(help="One per available core if left out.")]
ContextOption = Annotated[int | None, Option(help="Most tokens of prompt and answer together.")]


def given(command: Context, kind: type[Fields]) -> dict[str, Any]:
    """Those of the command's options that are fields of `kind`."""
    return {name: value for name, value in command.params.items() if name in kind.model_fields}


def open_runtime(command: Context, **fixed: object) -> Runtime:
    return Runtime(command.params["model"], parse(Options, given(command, Options) | fixed))
