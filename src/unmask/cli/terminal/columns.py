"""A plain table, which `cut` and `grep` can read. No name is ever shortened."""

from collections.abc import Sequence


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    cells = [
        ["".join(filter(str.isprintable, cell)) for cell in row] for row in rows
    ]  # a model's files may say anything
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
