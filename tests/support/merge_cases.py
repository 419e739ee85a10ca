"""Merges that a model wrote and labelled for this project. Those in merges/latest/ are the benchmark's,
and their originals are the files of the same names.

A file in merges/ holds the original, then its cases. A case opens with `=== title [quirk]`, and each of its lines
with a sign: space for context, `-` removed, `+` added, `=` context that the update leaves out, `!` an addition
that it spells otherwise, and `~` for what is in the update alone, such as its markers.
"""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    name: str
    original: str
    update: str
    expected: str
    may_be_refused: bool = False


def originals() -> dict[str, str]:
    return {name: original for name, original, _ in _files()}


def cases(folder: str = "") -> list[Case]:
    files = originals()
    return [_case(name, files[name], text) for name, _, texts in _files(folder) for text in texts]


def faults() -> list[Case]:
    """Ten that an earlier merger got wrong."""
    rows = map(json.loads, Path(__file__).with_name("merges").joinpath("faults.jsonl").read_text("utf-8").splitlines())
    return [
        Case(row["name"], row["original"], row["update"], row["expected"], row["refusal_is_enough"]) for row in rows
    ]


def _files(folder: str = "") -> Iterator[tuple[str, str, list[str]]]:
    for path in sorted(Path(__file__).with_name("merges").joinpath(folder).glob("*.txt")):
        original, *texts = re.split(r"(?m)^=== ", path.read_text("utf-8"))
        yield path.stem, original, texts


def _case(name: str, original: str, text: str) -> Case:
    title, _, body = text.partition("\n")

    def side(lines: str, signs: str) -> str:
        return "".join(line[1:] + "\n" for line in lines.splitlines() if line[:1] in signs)

    expected = original
    for hunk in re.split(r"(?m)^~.*\n", body):
        old, new = "\n" + side(hunk, " -="), "\n" + side(hunk, " +=!")
        if old != new:
            if ("\n" + expected).count(old) != 1:
                raise ValueError(f"A hunk of {name}: {title} does not fit in exactly one place.")
            expected = ("\n" + expected).replace(old, new)[1:]

    update = side(body, " +~").removesuffix("\n")
    if "[dedented]" in title:
        update = textwrap.dedent(update)
    if "[spaces]" in title:
        update = update.expandtabs(4)
    if "[crlf]" in title:
        original, expected = original.replace("\n", "\r\n"), expected.replace("\n", "\r\n")
    if "[no final newline]" in title:
        original, expected = original[:-1], expected[:-1]
    return Case(f"{name}: {title}", original, update, expected, "[unclear]" in title)
