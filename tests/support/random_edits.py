"""Random edits to real source files, abridged with unchanged lines on both sides of each."""

import itertools
import random
from collections.abc import Sequence

from tests.support.merge_cases import Case
from unmask.editing.merging.comments import wording
from unmask.editing.merging.lines import WORD, margin, rows_of
from unmask.editing.merging.source import SourceFile

_MARKERS = ["// ... existing code ...", "# ...", "/* rest of the file */", "# everything else is unchanged\n"]
_VAGUE = ["current settings", "(members)", "setup", "the usual steps", "details", "old part", "leave this alone"]
_COMMENT_AND_LINE = {"py": ("# {}", "zebra = 42"), "yaml": ("# {}", "zebra: 42"), "css": ("/* {} */", "zoom: 42;")}


def vaguely_abridged(name: str, text: str, rng: random.Random) -> str:
    """One of the file's blocks, with a new line, and a comment in the place of all that it held."""
    rows = rows_of(text)
    lines = SourceFile(rows).lines
    block = rng.choice([line for line in lines if line.end > line.index + 2 and not line.closes])
    first = lines[block.index + 1]
    last = lines[block.end - 1]
    comment, new = _COMMENT_AND_LINE.get(name.rpartition(".")[2], ("// {}", "zebra();"))
    body = [f"{margin(rows[first.row])}{own}\n" for own in rng.sample([comment.format(rng.choice(_VAGUE)), new], 2)]
    return "".join([rows[block.row], *body, *[rows[last.row]] * last.closes])


def random_edit(name: str, text: str, rng: random.Random) -> Case | None:
    """None if the update is also the abridgement of another edit, which no reader could tell from this one."""
    rows = text.splitlines(keepends=True)
    filled = [number for number, row in enumerate(rows) if row.strip()]
    marker = rng.choice(_MARKERS) + "\n"
    update = [marker]
    expected = []
    copied = 0
    for at in sorted(rng.sample(range(4, len(filled) - 12, 16), rng.randint(1, min(3, len(filled) // 16 - 1)))):
        at += rng.randrange(4)
        count = rng.choice([0, 0, 1, 1, 1, 2, 3, 5])
        start = filled[at]
        stop = filled[at + count]
        new = _new_rows(rows, start, stop, rng)
        above = rows[filled[at - rng.randint(1, 3)] : start]
        below = rows[stop : filled[at + count + rng.randrange(3)] + 1]
        if _could_be_another_edit(rows[start:stop], above, new, below):
            return None
        update += [*above, *new, *below, marker]
        expected += rows[copied:start] + new
        copied = stop
    return Case(name, text, "".join(update), "".join(expected + rows[copied:]))


def _new_rows(rows: Sequence[str], start: int, stop: int, rng: random.Random) -> list[str]:
    def reworded(row: str) -> str:
        words = list(WORD.finditer(row))
        if not words:
            return row
        word = rng.choice(words[len(words) // 2 :])
        return f"{row[: word.end()]}{rng.randrange(10, 100)}{row[word.end() :]}"

    olds = list(rows[start:stop])
    # A comment in the place of code would be a marker.
    peers = [row for row in rows if row.strip() and margin(row) == margin(rows[start]) and not wording(row.strip())]
    peers = peers or [rows[start]]
    borrowed = [reworded(rng.choice(peers)) for _ in range(rng.randint(1, 3))]
    if not olds:
        return borrowed
    return rng.choice([[], list(map(reworded, olds)), borrowed])


def _could_be_another_edit(olds: list[str], above: list[str], new: list[str], below: list[str]) -> bool:
    """Where the deleted lines hold a copy of the context, a smaller deletion has the same context."""
    olds, above, below = ([row for row in side if row.strip()] for side in (olds, above, below))
    inner = itertools.chain(
        ((above + olds)[shift : shift + len(above)] == above for shift in range(1, len(olds) + 1)),
        ((olds + below)[shift : shift + len(below)] == below for shift in range(len(olds))),
    )
    return any(inner)
