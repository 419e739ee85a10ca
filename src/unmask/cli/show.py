import os
from datetime import datetime
from typing import Annotated

from typer import Argument

from unmask import system
from unmask.cli.terminal.columns import print_columns
from unmask.errors import UnmaskError
from unmask.library import names, records
from unmask.library.catalogue import Entry, entry_for
from unmask.library.records import Record
from unmask.progress import gigabytes

Facts = dict[str, str | None]


def show(
    model: Annotated[str, Argument(help="A model of the library or the catalogue, a GGUF file or a folder.")],
) -> None:
    """Describe a model."""
    installed = records.installed()
    record = names.find(model, installed) or names.find_by_path(model, installed)
    entry = entry_for(record.source.partition("@")[0] if record else names.in_full(model))
    if record:
        facts = _of_record(record)
    elif os.path.exists(model):  # noqa: PTH110  (unlike pathlib's, it never raises)
        facts = _of_path(model)
    elif entry:
        facts = _of_entry(entry)
    else:
        raise UnmaskError(f"{model} is neither in the library nor in the catalogue; {names.how_to_pull(model)}.")
    if entry:
        facts["Good for"] = entry.good_for
        facts["Has run"] = (
            "on its real weights" if entry.has_run else "not on its real weights, only as a tiny random checkpoint"
        )
    print_columns([(label, value) for label, value in facts.items() if value])


def _of_record(record: Record) -> Facts:
    card = record.card
    return {
        "Name": card.name,
        "Source": record.source,
        "Dated": f"{datetime.fromtimestamp(card.modified_at):%Y-%m-%d}",
        "Family": card.family,
        "Parameters": records.rounded_count(card.parameters),
        "Weights": f"{card.weights}, from {f'GGUF {card.quantisation}' if card.quantisation else 'safetensors'}",
        "Note": card.note,
        "Disk": gigabytes(record.disk_bytes()),
        "Memory": f"{gigabytes(card.memory)}, and more for a long context",
        "Context": f"{card.context} tokens",
        "Decoding": ", or ".join(dict.fromkeys([card.decoding, *card.decodings])),
        "Drafter": card.drafter,
        "Abilities": ", ".join(card.abilities),
        "Options": " ".join(f"--{name.replace('_', '-')} {value}" for name, value in record.options.items()),
    }


def _of_path(path: str) -> Facts:
    """From its header alone: nothing is packed."""
    from unmask.loading.converted import open_checkpoint

    checkpoint = open_checkpoint(path)
    return {
        "Name": checkpoint.name,
        "Installed": "no; `unmask pull` enters it in the library",
        "Family": checkpoint.config.architecture,
        "Parameters": records.rounded_count(checkpoint.architecture.weight_count),
        "Weights": f"GGUF {checkpoint.quantisation}" if checkpoint.quantisation else "safetensors",
        "Note": checkpoint.repacking_note("int8"),
        "Context": f"{checkpoint.architecture.context} tokens",
    }


def _of_entry(entry: Entry) -> Facts:
    memory = system.memory_bytes()
    weights = entry.weights_within(memory)
    return {
        "Name": entry.source,
        "Installed": f"no; {names.how_to_pull(entry.source)}",
        "Memory": ", ".join(f"{size:g} GB in {kind}" for kind, size in entry.gigabytes.items()),
        "Fits": f"{f'in {weights}' if weights else 'no'}; there are {gigabytes(memory)}",
        "Drafter": ", ".join(entry.drafter.values()),
    }
