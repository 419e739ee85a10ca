"""The shape of code in any language, read from its indentation."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_ROW = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_WORD = re.compile(r"\w+")
_CLOSER = re.compile(r"[)\]}]|\{$|</|/?>$|(?:end|fi|done|esac)\b\W*$")
_COMMENT = re.compile(r"//|/\*|\*|#(?!\[|include|define)|--\s|<!--|;|\"\"\"")
_DEFINITION = re.compile(
    r"(?:[\w()]+ ){0,3}?(?:def|func|function|fn|fun|sub|class|struct|enum|interface|trait|type|mod|module)"
    r" (?:\([^)]*\) )?(\w+)"
)
_STATEMENT = re.compile(
    r"(?:if|elif|else|for|while|with|try|except|catch|finally|do|switch|match|case|select|impl|import|use|assert)\b|<"
)
_SUBJECT = re.compile(r"(return\b|from \S+)|[^=:({]*?([^\s=:({]+) ?(?:[=:{]|\((?:[\"'][^\"']*)?)")
_SUBJECT_WITHIN = 100  # characters


@dataclass(eq=False)
class Line:
    """A row that is not blank."""

    text: str  # without the space around it
    indent: int
    row: int  # among all rows
    index: int  # among lines
    end: int  # the index past the block that it opens, with its closing line
    closes: bool
    parent: "Line | None"  # what opens the block that it is in, or that it closes

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(_WORD.findall(self.text))

    @cached_property
    def subject(self) -> str | None:
        """What the line defines, assigns or calls."""
        if self.closes or self.is_comment or _STATEMENT.match(self.text):
            return None
        head = self.text[:_SUBJECT_WITHIN]
        if named := _DEFINITION.match(head):
            return named[1]
        found = _SUBJECT.match(head)
        return (found[1] or head[found.start(2) : found.end()].rstrip(" =:{(")) if found else None

    @property
    def calls(self) -> bool:
        return not self.defines and "(" in self.text.partition("=")[0]

    @property
    def keyword(self) -> str:
        """Its first word, such as a statement's or a tag's."""
        return found[0] if (found := _WORD.search(self.text)) else ""

    @property
    def is_comment(self) -> bool:
        return bool(_COMMENT.match(self.text))

    @property
    def is_preamble(self) -> bool:
        """A comment, a decorator or an attribute: it belongs to the line below."""
        return self.is_comment or self.text.startswith(("@", "#["))

    @property
    def unclosed(self) -> int:
        return 0 if self.is_comment else unclosed(self.text)

    @property
    def opens(self) -> bool:
        return self.end > self.index + 1 or (self.text.endswith((":", "{", "(", "[")) and not self.is_comment)

    @cached_property
    def defines(self) -> bool:
        """Whether it opens a block that has a name: a function, a class, a section."""
        if not self.opens or self.subject in (None, "return"):
            return False
        return self.text.endswith((":", "{")) or bool(_DEFINITION.match(self.text[:_SUBJECT_WITHIN]))

    def ancestor(self, indent: int) -> "Line":
        """The statement that holds this line, as far out as that indentation."""
        line = self
        while line.parent and (line.indent > indent or (line.closes and line.parent.indent == line.indent)):
            line = line.parent
        return line


def rows_of(text: str) -> list[str]:
    """With their endings. Unlike `splitlines`, it leaves form feeds and the like alone."""
    return _ROW.findall(text)


def margin(row: str) -> str:
    return row[: len(row) - len(row.lstrip(" \t"))]


def width(row: str) -> int:
    return len(margin(row).expandtabs(4))


def unclosed(text: str) -> int:
    """How many more brackets it opens than it closes."""
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))


def words_of(lines: Sequence[Line]) -> frozenset[str]:
    return frozenset().union(*(line.words for line in lines))


def outline(rows: Sequence[str]) -> list[Line]:
    lines: list[Line] = []
    blocks: list[Line] = []
    for number, row in enumerate(rows):
        if not (text := row.strip()):
            continue
        indent, closes = width(row), bool(_CLOSER.match(text))
        while blocks and blocks[-1].indent >= indent + closes:
            blocks.pop().end = len(lines)
        lines.append(Line(text, indent, number, len(lines), len(lines) + 1, closes, blocks[-1] if blocks else None))
        if not closes:
            blocks.append(lines[-1])
    for line in blocks:
        line.end = len(lines)
    return lines


class Original:
    """The file that is being changed, with the indexes that keep a merge near linear."""

    def __init__(self, rows: list[str]) -> None:
        self.rows = rows
        self.lines = outline(rows)
        self._by_text: defaultdict[str, list[int]] = defaultdict(list)
        self._by_indented_text: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self._by_name: defaultdict[str | None, list[int]] = defaultdict(list)
        self._by_word: defaultdict[str, list[int]] = defaultdict(list)
        for line in self.lines:
            self._by_text[line.text].append(line.index)
            self._by_indented_text[line.indent, line.text].append(line.index)
            if line.defines:
                self._by_name[line.subject].append(line.index)
            for word in line.words:
                self._by_word[word].append(line.index)
        self._rarity = {word: 1 / math.log2(2 + len(places)) for word, places in self._by_word.items()}

    def with_text(self, line: Line) -> Sequence[int]:
        return self._by_text.get(line.text, ())

    def with_text_and_indent(self, line: Line) -> Sequence[int]:
        return self._by_indented_text.get((line.indent, line.text), ())

    def with_name(self, line: Line) -> Sequence[int]:
        return self._by_name.get(line.subject, ()) if line.defines else ()

    def with_word(self, word: str) -> Sequence[int]:
        return self._by_word.get(word, ())

    def information(self, words: frozenset[str]) -> float:
        """Rare words count for more."""
        return math.fsum(map(self._rarity.get, words, itertools.repeat(1.0)))

    def likeness(self, new: frozenset[str], old: frozenset[str]) -> float:
        """From 0 to 1."""
        return 2 * self.information(new & old) / (self.information(new) + self.information(old) or 1)

    def share(self, words: frozenset[str], others: frozenset[str]) -> float:
        """How much of what some words say is in the others too."""
        return self.information(words & others) / (self.information(words) or 1)
