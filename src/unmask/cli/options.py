"""Options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Context, Option

from unmask.backends.choose import BackendName, WeightType
from unmask.decoding.choose import Decoding
from unmask.errors import UnmaskError
from unmask.frontend.runtime import DEFAULT_MODEL, Options, Runtime
from unmask.library.install import open_model
from unmask.request import Fields, parse

_MODEL_HELP = "A model of the library, of the catalogue or on the hub, a folder, a GGUF file, or REPO:QUANT."

ModelOption = Annotated[str | None, Option(metavar="NAME_OR_PATH", help=_MODEL_HELP, show_default=DEFAULT_MODEL)]
ModelArgument = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)]
RevisionOption = Annotated[str | None, Option(help="A branch, tag or commit of a model on the hub.")]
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
CompileOption = Annotated[
    bool, Option("--compile", help="Runs the torch backend's step as compiled graphs. The first load takes minutes.")
]
ThreadsOption = Annotated[int | None, Option(help="One per available core if left out.")]
ContextOption = Annotated[int | None, Option(help="Most tokens of prompt and answer together.")]


def given(command: Context, kind: type[Fields]) -> dict[str, Any]:
    """Those of the command's options that are fields of `kind`."""
    return {name: value for name, value in command.params.items() if name in kind.model_fields}


def named_model(command: Context) -> str | None:
    """By --model, or as an argument."""
    named = {command.params.get(name) for name in ("model", "model_argument")} - {None}
    if len(named) > 1:
        raise UnmaskError("The model is named both by --model and as an argument; leave one out.")
    return named.pop() if named else None


def open_runtime(command: Context, **fixed: object) -> Runtime:
    chosen = parse(Options, given(command, Options) | fixed)
    runtime = open_model(named_model(command) or DEFAULT_MODEL, chosen, command.params.get("revision"))
    command.call_on_close(runtime.close)
    return runtime
