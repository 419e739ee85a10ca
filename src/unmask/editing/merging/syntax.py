"""A file's structure, from the first tree-sitter grammar that parses it. Apply is never told the file's name."""

import importlib
import itertools
import re
import time
from collections.abc import Iterator, Sequence

import regex
from tree_sitter import Language, Node, Parser

from unmask.cancellation import check_cancelled
from unmask.editing.merging.lines import Line, margin

# Each grammar's package and function. Markup would pass for JSX, and YAML accepts almost any text.
_GRAMMARS = {
    "HTML": ("html", "language"),
    "JSON": ("json", "language"),
    "Python": ("python", "language"),
    "Go": ("go", "language"),
    "JavaScript": ("javascript", "language"),
    "TSX": ("typescript", "language_tsx"),
    "TypeScript": ("typescript", "language_typescript"),
    "Rust": ("rust", "language"),
    "Java": ("java", "language"),
    "CSS": ("css", "language"),
    "C": ("c", "language"),
    "C++": ("cpp", "language"),
    "YAML": ("yaml", "language"),
}
# A list of words or settings parses in most grammars, and must not be held to their rules.
# Unlike `re`, this engine lets other threads run while it searches a large file.
_CODE = regex.compile(rb"[;{]|\w\(|(?m:^import )")
_SIGNS = {
    "JSON": regex.compile(rb"\A\s*[\[{]"),
    "Python": regex.compile(rb"\w\(|(?m:^(?:import|from|class) )"),
    "YAML": regex.compile(rb"\A(?:[#%].*\n|---\s|\n)*(?:- )?[\w.\"'-]+:\s"),
    "HTML": regex.compile(rb"\A\s*<"),
}
_KIN = (("JavaScript", "TSX", "TypeScript"), ("Java", "C", "C++"), ("Python", "YAML"))
_EMBEDDED = {"script_element": "JavaScript", "style_element": "CSS"}
_DEFINITION = re.compile(
    r"(?:function|generator_function|method|constructor|class|abstract_class|interface|enum|record|type|type_alias"
    r"|namespace)_(?:definition|declaration)|(?:function|struct|enum|impl|trait|mod)_item|(?:class|enum)_specifier"
    r"|rule_set|(?:media|keyframes)_statement|block_mapping_pair"
)
_FUNCTION_VALUES = {"arrow_function", "function_expression"}
# These begin where their first child does, and are no statement of their own.
_CONTAINER = re.compile(
    r"block(?:_node|_mapping|_sequence)?|statement_list|document|stream|decorated_definition|modifiers"
    r"|template_declaration|labeled_statement|preproc_(?:if|el)\w*|\w*text|\w*_(?:content|fragment)"
)
_STRING = re.compile(r"(?:template_|raw_)?string(?:_literal)?|text_block")
_TOO_DEEP = re.compile(rb"(?m)^[ \t?:-]{120}")  # some grammars overrun a buffer at 250 levels
_CHUNK = 4096  # bytes; other threads run between two
_MAX_SECONDS = 5.0  # of one parse


def read_structure(rows: Sequence[str], lines: Sequence[Line]) -> str | None:
    """Nests the lines as the file's syntax says, and gives its language. None leaves them as they are."""
    source = _source(rows)
    for language in _GRAMMARS:
        if _shows_signs(source, language) and (root := _parse(source, language)):
            _Outliner(rows, lines, language).run(root)
            return language
    return None


def first_error(before: Sequence[str], after: Sequence[str], language: str) -> int | None:
    """The row at which a file that parsed no longer does. It may be valid in several languages: one must remain."""
    old = _source(before)
    new = _source(after)
    kin = next((family for family in _KIN if language in family), ())
    for own in dict.fromkeys([language, *kin]):
        rows = _error_rows(new, own)
        if not rows and (own == language or (_shows_signs(old, own) and _parse(old, own))):
            return None
        if own == "HTML" and len(rows) <= len(_error_rows(old, own)):
            return None
    return _error_rows(new, language)[0]


def _shows_signs(source: bytes, language: str) -> bool:
    return bool(_SIGNS.get(language, _CODE).search(source))


def _error_rows(source: bytes, language: str) -> list[int]:
    """One at most, except in HTML, whose grammar lets stray tags and broken scripts pass."""
    root, reached = _attempt(source, language)
    if root is None:
        return [reached]
    if language == "Python":
        return list(itertools.islice(_ill_indented_rows(root), 1))
    rows = []
    for parent in _tall_nodes(root) if language == "HTML" else ():
        for node in parent.named_children:
            if node.type == "erroneous_end_tag":
                rows.append(node.start_point[0])
            elif node.type == "raw_text" and parent.type in _EMBEDDED:
                rows += [node.start_point[0] + row for row in _error_rows(node.text or b"", _EMBEDDED[parent.type])]
    return rows


def _source(rows: Sequence[str]) -> bytes:
    return "".join(row.rstrip("\r\n") + "\n" for row in rows).encode(errors="replace")


def _parse(source: bytes, language: str) -> Node | None:
    root, _ = _attempt(source, language)
    return None if root is None or (language == "Python" and any(True for _ in _ill_indented_rows(root))) else root


def _attempt(source: bytes, language: str) -> tuple[Node | None, int]:
    """The tree, or else the row of the first error. It stops there, so that a wrong grammar costs next to nothing."""
    if too_deep := _TOO_DEEP.search(source):
        return None, source.count(b"\n", 0, too_deep.start())
    package, function = _GRAMMARS[language]
    grammar = getattr(importlib.import_module(f"tree_sitter_{package}"), function)()
    deadline = time.thread_time() + _MAX_SECONDS
    reached = 0

    def should_stop(offset: int, has_error: bool) -> bool:
        nonlocal reached
        reached = offset
        return has_error or time.thread_time() > deadline or _is_cancelled()

    try:
        tree = Parser(Language(grammar)).parse(lambda at, _: source[at : at + _CHUNK], progress_callback=should_stop)
    except ValueError:
        check_cancelled()
        return None, source.count(b"\n", 0, reached)
    node = tree.root_node
    if not node.has_error:
        return node, 0
    while inner := next((child for child in node.children if child.has_error), None):
        node = inner
    return None, node.start_point[0]


def _is_cancelled() -> bool:
    """An exception must not cross the parser."""
    try:
        check_cancelled()
    except BaseException:
        return True
    return False


def _ill_indented_rows(root: Node) -> Iterator[int]:
    """Python's grammar lets a block be empty, and a line stand deeper than its block."""
    blocks = (child for node in _tall_nodes(root) for child in node.named_children if child.type == "block")
    for block in itertools.chain([root], blocks):
        starts = [child.start_point for child in block.named_children if not child.is_extra]
        columns = dict(reversed(starts))
        if block != root and not starts:
            yield block.start_point[0]
        yield from (row for row, column in sorted(columns.items()) if column != starts[0][1])


def _tall_nodes(root: Node) -> Iterator[Node]:
    """Those of several rows, each before its children. The rest are most of a tree, and say little."""
    waiting = [root]
    while waiting:
        check_cancelled()
        node = waiting.pop()
        yield node
        waiting += [
            child
            for child in node.named_children
            if child.end_point[0] > child.start_point[0]
            or child.type.endswith(("_definition", "_statement", "_clause"))
        ]


class _Outliner:
    def __init__(self, rows: Sequence[str], lines: Sequence[Line], language: str) -> None:
        self._rows = rows
        self._lines = lines
        self._language = language
        self._count_through = [0] * (len(rows) + 1)  # how many lines there are up to each row, and on it
        count = 0
        for number, row in enumerate([*rows, ""]):
            count += bool(row.strip())
            self._count_through[number] = count

    def run(self, root: Node) -> None:
        self._read(root, 0)
        blocks: list[Line] = []
        for line in self._lines:
            while blocks and blocks[-1].end <= line.index:
                blocks.pop()
            line.parent = blocks[-1] if blocks else None
            if line.end > line.index + 1:
                line.end = min(line.end, line.parent.end) if line.parent else line.end
                blocks.append(line)

    def _read(self, root: Node, top: int) -> None:
        """`top` is the file's row at which the tree's text begins."""
        for parent in _tall_nodes(root):
            for node in parent.named_children:
                if node.type == "raw_text" and parent.type in _EMBEDDED:
                    if embedded := _parse(node.text or b"", _EMBEDDED[parent.type]):
                        self._read(embedded, top + node.start_point[0])
                elif not _CONTAINER.fullmatch(node.type):
                    self._note(node, top)

    def _note(self, node: Node, top: int) -> None:
        line = self._lines[self._count_through[top + node.start_point[0]] - 1]
        end = self._end(node, top)
        if node.type.endswith("comment"):
            for inner in self._lines[line.index + (not line.is_comment) : end]:
                inner.is_comment = True
                inner.closes = False
            return
        if _STRING.fullmatch(node.type):
            for inner in self._lines[line.index + 1 : end]:
                inner.in_string = True
        if line.is_preamble and node.type not in ("decorator", "annotation", "attribute_item"):
            name = node.child_by_field_name("name")
            if not name:
                return
            line = self._lines[self._count_through[top + name.start_point[0]] - 1]
        if line.closes:
            return
        while end > line.index + 1 and self._lines[end - 1].is_comment and self._lines[end - 1].indent <= line.indent:
            end -= 1
        line.end = max(line.end, end)
        line.defines |= self._is_definition(node, line)

    def _end(self, node: Node, top: int) -> int:
        """The index past its last line. Some nodes take in the white space that follows them."""
        row, column = node.end_point
        row += top
        if row >= len(self._rows) or (row > top + node.start_point[0] and column <= len(margin(self._rows[row]))):
            row -= 1
        return self._count_through[row]

    def _is_definition(self, node: Node, line: Line) -> bool:
        if node.type in _FUNCTION_VALUES:  # a handler that has a name, a route or a test
            return line.opens and (line.assigns or " " in (line.subject or ""))
        is_key = node.type == "pair" and self._language == "JSON"
        return (is_key or bool(_DEFINITION.fullmatch(node.type))) and line.subject is not None
