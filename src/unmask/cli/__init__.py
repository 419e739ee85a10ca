"""The `unmask` command: one short file per subcommand."""

import sys

import typer

from unmask.cli import chat, convert, run, serve, train
from unmask.errors import UnmaskError

app = typer.Typer(
    help="Serve language models by parallel denoising.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run.run, chat.chat, serve.serve, train.train, convert.convert):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="unmask")
    except UnmaskError as error:
        sys.exit(f"unmask: {error}")
    except MemoryError:
        sys.exit("unmask: There is not enough memory; choose a smaller model, or lower --context.")
