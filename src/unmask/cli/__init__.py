"""The `unmask` command: one short file per subcommand."""

import importlib
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import unmask
from unmask.errors import UnmaskError

_COMMANDS = "run chat fill build serve pull list show rm train convert bench eval rank"
_SETTINGS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


class _Commands(TyperGroup):
    """Imports a command when it is asked for. Those that load models take a second to import, and `list` must not."""

    def list_commands(self, ctx: Any) -> list[str]:
        return _COMMANDS.split()

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        names = self.list_commands(ctx)
        for name in [cmd_name] if cmd_name in names else names:  # a misspelt one is compared with all
            module = importlib.import_module(f"unmask.cli.{name}")
            alone = typer.Typer(**_SETTINGS)
            alone.command(name)(getattr(module, "list_models" if name == "list" else name))
            self.commands[name] = typer.main.get_command(alone)
        return self.commands.get(cmd_name)


app = typer.Typer(
    cls=_Commands,
    help="Serve language models by parallel denoising.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    **_SETTINGS,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"unmask {unmask.__version__}")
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
