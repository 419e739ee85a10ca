"""The `unmask` command: one short file per subcommand."""

import sys

import typer

from unmask.cli import bench, chat, convert, eval, fill, rank, run, serve, train
from unmask.errors import UnmaskError

app = typer.Typer(
    help="Serve language models by parallel denoising.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run.run,
    chat.chat,
    fill.fill,
    serve.serve,
    train.train,
    convert.convert,
    bench.bench,
    eval.eval,
    rank.rank,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="unmask")
    except UnmaskError as error:
        sys.exit(f"unmask: {error}")
    except MemoryError:
        sys.exit("unmask: There is not enough memory; choose a smaller model, or lower --context.")
