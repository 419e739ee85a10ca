"""Text as lines that nest. Indentation gives the nesting of an update, and of a file that no grammar parses."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unmask.cancellation import check_cancelled

WORD = re.compile(r"\w+")

_ROW = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_CLAUSE = r"(?:else|elif|elsif|except|catch|finally)\b"
_CLOSER = re.compile(rf"[)\]}}]|\{{$|</|/?>$|(?:end|fi|done|esac)\W*$|{_CLAUSE}")
_BARE_CLOSER = re.compile(r"\W+|</[\w.:-]*>\W*|(?:end|fi|done|esac)\W*")
_COMMENT = re.compile(r"//|/\*|\{ ?/\*|\*(?:/|$| [^{])|#+(?: |$)|-- |<!--|;+ ")
_STATEMENT = re.compile(
    r"(?:if|for|while|with|try|do|switch|match|case|select|assert|await|yield|raise|throw|defer|go)\b(?![:.]| =)"
    r"|- |try:$"
)
_DEFINITION = re.compile(
    r"(?:[\w()]+ ){0,3}?(?:def|func|function\*?|fn|fun|sub|class|struct|enum|interface|trait|type|mod|module)"
    r" (?:\(\w* ?\*?(\w+)[^)]*\) )?(\w+)(?! ?[*&\w]+\()"
)
_IMPORT = re.compile(r"(return)\b|(from \S+) import |import .* (from \S+?);?$|<[\w.-]+ (?:.* )?(id=\S+?[\"'])")
_LABEL = re.compile(r"([^=(]+?) ?\{$")
_ASSIGNED = re.compile(r"(?:[\w<>\[\],*&:?]+ )*?[*&]*((?:[\w$.\[\]\"'@#/~-]|::|->|, )+)\?? ?(?::?=(?![=>])|:(?!:))")
_CALLED = re.compile(r"(?:[\w<>\[\],*&:?]+ )*?[*&]*((?:[\w$.@~!]|::|->)+) ?\(([\"'`][^\"'`]*)?")
_EXIT = re.compile(r"(?:return|raise|throw)\b")
_HEAD = 120  # characters of a line that can name it
_LONGEST_SIGNATURE = 40  # lines


@dataclass(eq=False, slots=True)
class Line:
    """A row that is not blank."""

    text: str  # without the space around it
    indent: int
    row: int  # among all rows
    index: int  # among lines
    end: int  # the index past the statement that it begins
    closes: bool  # ends a block, or goes on with its statement, as `else` does
    is_comment: bool
    parent: "Line | None" = None  # what opens the block that it is in, or that it closes
    defines: bool = False  # a function, a class, a rule or a key
    in_string: bool = False

    @property
    def words(self) -> frozenset[str]:
        return frozenset(WORD.findall(self.text))

    @property
    def subject(self) -> str | None:
        """What it defines, assigns or calls."""
        head = self.text[:_HEAD]
        if self.closes or self.is_comment or _STATEMENT.match(head):
            return None
        for pattern in (_DEFINITION, _IMPORT, _LABEL, _ASSIGNED, _CALLED):
            if found := pattern.match(head):
                return " ".join(filter(None, found.groups()))
        return None

    @property
    def assigns(self) -> bool:
        return self.subject is not None and bool(_ASSIGNED.match(self.text[:_HEAD]) or _IMPORT.match(self.text[:_HEAD]))

    @property
    def keyword(self) -> str:
        """Its first word, such as a statement's or a tag's."""
        found = WORD.search(self.text)
        return found[0] if found else ""

    @property
    def exits(self) -> bool:
        """Nothing can follow it in its block."""
        return bool(_EXIT.match(self.text))

    @property
    def is_bare(self) -> bool:
        """It ends a block, and says nothing of which."""
        return self.closes and bool(_BARE_CLOSER.fullmatch(self.text))

    @property
    def is_preamble(self) -> bool:
        """A comment, a decorator or an attribute: it belongs to the line below."""
        return self.is_comment or (self.text.startswith(("@", "#[")) and not self.text.endswith(("{", ";")))

    @property
    def opens(self) -> bool:
        if self.is_comment:
            return False
        return self.end > self.index + 1 or self.text.endswith((":", "{", "(", "["))

    def ancestors(self) -> Iterator["Line"]:
        """Itself, and then the lines that hold it, from the inside out."""
        line: Line | None = self
        while line:
            yield line
            line = line.parent

    def ancestor_at(self, indent: int) -> "Line | None":
        """The first line of the statement at that indentation that it is part of."""
        return next((line for line in self.ancestors() if line.indent == indent and not line.closes), None)

    def outermost(self) -> "Line":
        *_, top = self.ancestors()
        return top

    def holds(self, other: "Line") -> bool:
        return self.index < other.index < self.end


def rows_of(text: str) -> list[str]:
    """With their endings. Unlike `splitlines`, it leaves form feeds and the like alone."""
    return _ROW.findall(text)


def ending(row: str) -> str:
    return row[len(row.rstrip("\r\n")) :]


def margin(row: str) -> str:
    return row[: len(row) - len(row.lstrip(" \t"))]


def width(row: str) -> int:
    return len(margin(row).expandtabs(4))


def shifted(row: str, columns: int, tabs: bool) -> str:
    if not columns or not row.strip():
        return row
    wanted = max(0, width(row) + columns)
    return ("\t" * (wanted // 4) + " " * (wanted % 4) if tabs else " " * wanted) + row.lstrip(" \t")


def unclosed(text: str) -> int:
    """How many more brackets it opens than it closes."""
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))


def words_of(lines: Sequence[Line]) -> frozenset[str]:
    return frozenset(word for line in lines for word in WORD.findall(line.text))


def header_end(lines: Sequence[Line], first: Line) -> int:
    """The index of a block's first inner line, for a signature may take several."""
    depth = 0
    for index in range(first.index, min(first.end, first.index + _LONGEST_SIGNATURE)):
        text = lines[index].text
        depth += text.count("(") - text.count(")")
        if depth <= 0 or text.endswith("{"):
            brace_follows = index + 1 < first.end and lines[index + 1].text == "{"
            return index + 1 + brace_follows
    return first.index + 1


def preamble_start(lines: Sequence[Line], line: Line) -> int:
    """The index of the first comment or decorator that belongs to a line."""
    start = line.index
    while start and lines[start - 1].is_preamble and lines[start - 1].row + 1 == lines[start].row:
        if abs(lines[start - 1].indent - line.indent) > 1:
            break
        start -= 1
    return start


def flat_lines(rows: Sequence[str]) -> list[Line]:
    lines: list[Line] = []
    for number, row in enumerate(rows):
        check_cancelled()
        if text := row.strip():
            indent = width(row) + text.startswith("- ")  # in YAML, a dash indents
            opens_the_text = text == "{" and not lines and not indent  # elsewhere it follows a header
            closes = bool(_CLOSER.match(text)) and not opens_the_text
            lines.append(Line(text, indent, number, len(lines), len(lines) + 1, closes, bool(_COMMENT.match(text))))
    return lines


def nest_by_indentation(lines: Sequence[Line]) -> None:
    blocks: list[Line] = []
    for line in lines:
        check_cancelled()
        while blocks and blocks[-1].indent >= line.indent + line.closes:
            blocks.pop().end = line.index
        line.parent = blocks[-1] if blocks else None
        if not line.closes and not line.is_comment:
            blocks.append(line)
    for line in blocks:
        line.end = lines[-1].index + 1
    for line in lines:
        check_cancelled()
        line.defines = line.opens and _looks_like_a_definition(lines, line)


def outline(rows: Sequence[str]) -> list[Line]:
    lines = flat_lines(rows)
    nest_by_indentation(lines)
    return lines


def line_of(row: str) -> Line:
    return outline([row])[0]


def _looks_like_a_definition(lines: Sequence[Line], line: Line) -> bool:
    if line.subject in (None, "return"):
        return False
    if _DEFINITION.match(line.text[:_HEAD]) or line.text.endswith((":", "{")):
        return True
    last = lines[header_end(lines, line) - 1]
    return last.closes and last.text.endswith("{")
