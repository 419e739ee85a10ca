from typing import Annotated

from typer import Option

from unmask import system
from unmask.cli.terminal.columns import print_columns
from unmask.library import records
from unmask.library.catalogue import CATALOGUE, Entry
from unmask.progress import gigabytes, say

_NOT_RUN = 'Where a model has not run, its family was tested on a tiny random checkpoint, and "good for" is a guess.'


def list_models(
    catalogue: Annotated[bool, Option("--catalogue", help="List models worth pulling instead.")] = False,
) -> None:
    """List the models that are installed."""
    if catalogue:
        _list_catalogue()
        return
    known, faults = records.read_all()
    rows = [
        (record.name, gigabytes(record.disk_bytes()), record.card.decoding, record.card.drafter or "-")
        for record in known
        if record.is_whole
    ]
    print_columns([("NAME", "SIZE", "DECODING", "DRAFTER"), *rows])
    for fault in faults:
        say(str(fault))
    for name in (record.name for record in known if not record.is_whole):
        say(f"The files of {name} are gone; pull it again, or run `unmask rm {name}`.")
    if not known and not faults:
        say("No model is installed; `unmask list --catalogue` names some to pull.")


def _list_catalogue() -> None:
    memory = system.memory_bytes()
    rows = [
        (entry.short_name, *_fit(entry, memory), "yes" if entry.has_run else "no", entry.good_for)
        for entry in CATALOGUE
    ]
    print_columns([("NAME", "MEMORY", "FITS", "HAS RUN", "GOOD FOR"), *rows])
    say(f"\nFits: on the CPU, in {gigabytes(memory)}. Has run: in unmask, on its real weights.", _NOT_RUN)


def _fit(entry: Entry, memory: int) -> tuple[str, str]:
    if not (weights := entry.weights_within(memory)):
        return f"{min(entry.gigabytes.values()):g} GB", "no"
    is_usual = weights == next(iter(entry.gigabytes))
    return f"{entry.gigabytes[weights]:g} GB", "yes" if is_usual else f"in {weights}"
