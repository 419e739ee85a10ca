"""Puts back what a model left out of a rewritten region. Asked to change one function, it often writes only that."""

import re
from collections.abc import Iterator, Sequence

from unmask.editing.merging import UnclearUpdateError, comments, merge
from unmask.editing.merging.lines import Line, outline, preamble_start, words_of
from unmask.editing.merging.source import SourceFile

_DELETES = re.compile(r"\b(?:remove|delete|drop|inline|merge|combine|replace|rename|get rid)\b", re.IGNORECASE)
_ANY_DEFINITION = frozenset({"functions", "methods", "classes", "unused", "dead", "everything"})
_CLASS = re.compile(r"\b(?:class|impl|trait|interface|struct|namespace|mod|module)\b")


def restored(region: str, answer: str, instruction: str) -> str:
    """The region itself if the answer is abridged in a way that is unclear."""
    file = SourceFile([f"{row}\n" for row in region.split("\n")])
    rows = answer.split("\n")
    if any(_is_marker(row.strip()) and not file.with_text(row.strip()) for row in rows) or _is_a_method(file, rows):
        try:
            merged = merge(region, answer)
        except UnclearUpdateError:
            return region
        return region if merged.doubts else merged.text
    return _Restorer(file, rows, instruction).text()


def _is_marker(text: str) -> bool:
    words = comments.wording(text)
    return words is not None and (comments.is_marker_wording(words) or comments.says_kept(words))


def _is_a_method(file: SourceFile, rows: Sequence[str]) -> bool:
    """Whether the answer shows part of a class without the class."""
    first = next((line for line in outline(rows) if not line.is_preamble), None)
    namesakes = [file.lines[place] for place in file.with_name(first)] if first else []
    return bool(namesakes) and all(old.parent and _CLASS.search(old.parent.text) for old in namesakes)


class _Restorer:
    def __init__(self, file: SourceFile, rows: list[str], instruction: str) -> None:
        self._file = file
        self._rows = rows
        self._lines = outline(rows)
        self._may_delete = bool(_DELETES.search(instruction))
        self._named = comments.removed_words(instruction) if self._may_delete else frozenset()

    def text(self) -> str:
        rows = list(self._rows)
        insertions = list(self._omissions(None, None))
        for row, omitted in reversed(sorted(insertions, key=lambda insertion: insertion[0])):  # noqa: C413
            rows[row:row] = omitted
        return "\n".join(rows)

    def _omissions(self, old_block: Line | None, new_block: Line | None) -> Iterator[tuple[int, list[str]]]:
        """Each statement that one block lacks, with the row of the answer that it belongs before."""
        olds = _statements(self._file.lines, old_block)
        news = _statements(self._lines, new_block)
        twins = self._twins(olds, news)
        lost = [old for old in olds if old not in twins and old.defines and not self._is_to_go(old)]
        is_excerpt = bool(lost) or (not self._may_delete and bool(news) and all(new.defines for new in news))
        if not news or not any(old.defines for old in olds):
            return
        previous = None
        for old in olds:
            if twin := twins.get(old):
                previous = twin
                if _CLASS.search(old.text) and old.opens:
                    yield from self._omissions(old, twin)
            elif old in lost or (is_excerpt and not old.defines and not self._is_to_go(old)):
                start = preamble_start(self._file.lines, old)
                if previous:
                    yield self._lines[previous.end - 1].row + 1, self._own_rows(self._file.row_after(start), old.end)
                else:
                    blank = [""] * (self._file.row_before(old.end) - self._file.row_after(old.end))
                    first = self._lines[preamble_start(self._lines, news[0])]
                    yield (
                        first.row,
                        self._own_rows(self._file.row_before(start), old.end) + (blank or [""] * (old is olds[-1])),
                    )

    def _twins(self, olds: Sequence[Line], news: Sequence[Line]) -> dict[Line, Line]:
        """Each statement's new version: the same line, or one of the same name, or else one much like it."""
        twins = {}
        free = dict.fromkeys(news)
        for key in (lambda line: line.text, lambda line: line.subject):
            by_key: dict[str | None, list[Line]] = {}
            for new in reversed(free):
                by_key.setdefault(key(new), []).append(new)
            for old in olds:
                if old not in twins and key(old) and by_key.get(key(old)):
                    twins[old] = by_key[key(old)].pop()
                    del free[twins[old]]
        for new in list(free)[:16]:
            words = words_of(self._lines[new.index : new.end])
            likeness = {
                old: self._file.likeness(words, words_of(self._file.lines[old.index : old.end]))
                for old in olds
                if old not in twins and old.defines == new.defines
            }
            best = max(likeness, key=likeness.__getitem__, default=None)
            if best and likeness[best] >= 0.5:
                twins[best] = new
        return twins

    def _is_to_go(self, old: Line) -> bool:
        name = (old.subject or old.text).lower().split()[-1]
        return name in self._named or (old.defines and not self._named.isdisjoint(_ANY_DEFINITION))

    def _own_rows(self, row: int, stop: int) -> list[str]:
        return [own.removesuffix("\n") for own in self._file.rows[row : self._file.row_after(stop)]]


def _statements(lines: Sequence[Line], block: Line | None) -> list[Line]:
    inner = lines[block.index + 1 : block.end] if block else lines
    return [line for line in inner if line.parent is block and not line.closes and not line.is_preamble]
