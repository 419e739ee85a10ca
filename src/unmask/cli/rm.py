import sys
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option, confirm

from unmask.errors import UnmaskError
from unmask.library.removal import plan_removal
from unmask.progress import gigabytes


def rm(
    model: Annotated[str, Argument(help="A model of the library.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete a model. It says what will go, and asks."""
    removal = plan_removal(model)
    print(f"Removing {removal.name} frees {gigabytes(removal.freed_bytes())}.")
    lists: dict[str, Sequence[object]] = {
        "To delete from the hub's cache, which other programs may read too:": removal.downloaded,
        "To delete of unmask's packed weights:": [file for file in removal.packed if file.suffix != ".lock"],
        "To keep:": removal.kept,
    }
    for heading, entries in lists.items():
        if entries:
            print(heading, *entries, sep="\n  ")
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise UnmaskError("Nothing was deleted, since there is no terminal to ask on; add --yes.")
    if yes or confirm("Go ahead?", abort=True):
        removal.carry_out()
        print(f"Removed {removal.name}.")
