"""The file that is being changed."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from unmask.cancellation import check_cancelled
from unmask.editing.merging.lines import WORD, Line, flat_lines, nest_by_indentation
from unmask.editing.merging.syntax import read_structure


class SourceFile:
    """Its lines, with the indexes that keep a merge linear."""

    def __init__(self, rows: list[str]) -> None:
        self.rows = rows
        self.lines = flat_lines(rows)
        self.language = read_structure(rows, self.lines)
        if not self.language:
            nest_by_indentation(self.lines)
        self.uses_tabs = 2 * sum(row[0] == "\t" for row in rows) > sum(row[0] in " \t" for row in rows)
        self._by_text: defaultdict[str, list[int]] = defaultdict(list)
        self._by_name: defaultdict[str | None, list[int]] = defaultdict(list)
        self.word_counts = Counter[str]()
        for line in self.lines:
            check_cancelled()
            self._by_text[line.text].append(line.index)
            self.word_counts.update(WORD.findall(line.text))
            if line.defines:
                self._by_name[line.subject].append(line.index)

    def with_text(self, text: str) -> Sequence[int]:
        return self._by_text.get(text, ())

    def with_name(self, line: Line) -> Sequence[int]:
        """The definitions of what this line defines."""
        return self._by_name.get(line.subject, ()) if line.defines else ()

    def with_word(self, word: str) -> Sequence[int]:
        return self._by_word.get(word, ())

    def likeness(self, new: frozenset[str], old: frozenset[str]) -> float:
        """From 0 to 1."""
        return 2 * self._information(new & old) / (self._information(new) + self._information(old) or 1)

    def share(self, words: frozenset[str], others: frozenset[str]) -> float:
        """How much of what some words say is in the others too."""
        return self._information(words & others) / (self._information(words) or 1)

    def row_before(self, index: int) -> int:
        """The row of a line, past the blank ones before it."""
        return self.lines[index].row if index < len(self.lines) else len(self.rows)

    def row_after(self, count: int) -> int:
        """The row that follows the first `count` lines."""
        return self.lines[count - 1].row + 1 if count else 0

    def _information(self, words: frozenset[str]) -> float:
        """Rare words count for more."""
        counts = map(self.word_counts.get, words, itertools.repeat(1))
        return math.fsum(1 / math.log2(2 + count) for count in counts)

    @cached_property
    def _by_word(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for line in self.lines:
            check_cancelled()
            for word in line.words:
                places[word].append(line.index)
        return places
