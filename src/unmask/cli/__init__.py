"""The `unmask` command: one short file per subcommand."""

import sys
from typing import Annotated

import typer

from unmask import __version__
from unmask.cli import bench, build, chat, convert, eval, fill, rank, run, serve, train
from unmask.errors import UnmaskError

app = typer.Typer(
    help="Serve language models by parallel denoising.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    chat.chat,
    fill.fill,
    build.build,
    serve.serve,
    train.train,
    convert.convert,
    bench.bench,
    eval.eval,
    rank.rank,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"unmask {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="unmask")
    except UnmaskError as error:
        sys.exit(f"unmask: {error}")
    except MemoryError:
        sys.exit("unmask: There is not enough memory; choose a smaller model, or lower --context.")
