"""Blocks that the file lacks. However much their lines resemble the file's, they replace none."""

from collections.abc import Sequence

from unmask.editing.merging.hunks import Hunk
from unmask.editing.merging.outline import Line, Original, words_of

_COMPARED = 16  # blocks of the file


def fresh_lines(original: Original, hunk: Hunk) -> set[Line]:
    fresh: set[Line] = set()
    for line in hunk.lines:
        if line in fresh or not line.opens or hunk.leaves_open(line):
            continue
        body = hunk.lines[line.index + 1 : line.end]
        at_edge = line.index == 0 or line.end == len(hunk.lines)
        if _is_new_definition(original, line, body) or (at_edge and _is_another_of_its_kind(original, line, body)):
            start = line.index
            while start and _belongs_to_next(original, hunk.lines[start - 1], hunk.lines[start]):
                start -= 1
            fresh.update(hunk.lines[start : line.end])
    return fresh


def _is_new_definition(original: Original, header: Line, body: Sequence[Line]) -> bool:
    if not header.defines or original.with_name(header) or original.with_text(header):
        return False
    if len(words_of(body)) < 8:  # too little to show that it was only renamed
        return True
    rarest = min(body, key=lambda line: len(original.with_text(line)))
    starts = [place - (rarest.index - body[0].index) for place in original.with_text(rarest)[:_COMPARED]]
    return not any(
        [line.text for line in original.lines[start : start + len(body)]] == [line.text for line in body]
        for start in starts
        if start > 0 and original.lines[start - 1].defines
    )


def _is_another_of_its_kind(original: Original, header: Line, body: Sequence[Line]) -> bool:
    """An element, an object or a call whose opening line is in the file too, but with other contents."""
    places = original.with_text_and_indent(header)
    anonymous = header.text.startswith("<") or header.unclosed > header.text.endswith("{")
    if not places or len(places) > _COMPARED or not body or not (anonymous or header.text == "{"):
        return False
    namesakes = [original.lines[place] for place in places]
    is_list = len({old.parent for old in namesakes}) < len(namesakes)
    words = words_of(body)
    alike = max(
        original.likeness(words, words_of(original.lines[old.index + 1 : min(old.end, old.index + 4 * len(body) + 1)]))
        for old in namesakes
    )
    return body[-1].closes and alike < (0.6 if is_list else 0.25)


def _belongs_to_next(original: Original, line: Line, following: Line) -> bool:
    stock = line.is_preamble and not (line.is_comment and len(original.with_text(line)) == 1)
    return stock and line.row + 1 == following.row and abs(line.indent - following.indent) <= 1
