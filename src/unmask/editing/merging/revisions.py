"""Where a change has context on one side only: do its lines come beside the file's, or in their place?"""

import enum
import re
from collections.abc import Iterator, Sequence
from typing import overload

from unmask.editing.merging import comments, refusals
from unmask.editing.merging.anchors import Anchor, fresh_lines
from unmask.editing.merging.hunks import Hunk
from unmask.editing.merging.lines import WORD, Line, words_of
from unmask.editing.merging.source import SourceFile

_TOKEN = re.compile(r"\w+|\S")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_TRAILING_COMMENT = re.compile(r"\s(?:#|//|/\*|<!--) .*")
_DECLARATION = re.compile(r"(?:export )?(?:const|let|var|static|final)\b")
_COMPARED = 60  # lines of a statement

Statement = Sequence[Line]  # a line with the block that it opens, or a run of comments


class Kinship(enum.Enum):
    DISTINCT = enum.auto()
    UNCLEAR = enum.auto()
    REVISION = enum.auto()


def statements_from(lines: Sequence[Line], start: int, stop: int) -> Iterator[Statement]:
    """Those that follow one another in one block."""
    first = start
    while start < stop and not lines[start].closes and _are_siblings(lines[start], lines[first]):
        end = min(lines[start].end, stop)
        while lines[start].is_comment and end < stop and _goes_on(lines[end - 1], lines[end]):
            end += 1
        yield _Slice(lines, start, end)
        start = end


def statements_before(lines: Sequence[Line], start: int, stop: int, indent: int) -> Iterator[Statement]:
    """Those at that indentation that lead up to `stop`, the nearest first."""
    while stop > start:
        last = lines[stop - 1]
        head = last if last.is_comment and abs(last.indent - indent) <= 1 else last.ancestor_at(indent)
        if head is None or head.index < start or head.end > stop:
            return
        first = head.index
        while head.is_comment and first > start and _goes_on(lines[first - 1], lines[first]):
            first -= 1
        yield _Slice(lines, first, stop)
        stop = first


def revised_line(file: SourceFile, hunk: Hunk, room: range | None) -> Anchor | None:
    """For a hunk with no unchanged line: one that can only be the new version of a line of the file."""
    fresh = fresh_lines(file, hunk)
    for new in hunk.lines[:_COMPARED]:
        if new.parent or new.closes or new.is_preamble or new in fresh:
            continue
        rarest = sorted(
            (word for word in new.words if file.with_word(word)), key=lambda word: (file.word_counts[word], word)
        )
        places = {place for word in rarest[:4] for place in file.with_word(word)[:_COMPARED]}
        olds = [file.lines[place] for place in sorted(places) if room is None or place in room]
        olds = [old for old in olds if old.indent == new.indent and not old.closes and not old.in_string]
        namesakes = [old for old in olds if new.assigns and old.subject == new.subject != "return"]
        ranked = sorted(
            ((file.likeness(new.words, old.words), old) for old in namesakes or olds), key=lambda own: -own[0]
        )
        if not ranked or (len(ranked) > 1 and ranked[0][0] < ranked[1][0] + 0.2):
            continue
        likeness, old = ranked[0]
        is_near = likeness >= 0.5 or (bool(namesakes) and (not new.indent or room is not None))
        if is_near and kinship(file, [new], [old]) is Kinship.REVISION:
            return Anchor(new, old)
    return None


def replaced_count(file: SourceFile, news: Sequence[Statement], olds: Sequence[Statement]) -> tuple[int, int]:
    """How many of the file's statements go, and how many of the new ones it takes to replace them.

    Both lists lead away from the hunk's unchanged lines.
    """
    gone = 0
    used = 0
    doubt = None
    for position, new in enumerate(news[:_COMPARED]):
        spare = sum(not own[0].is_preamble for own in news[used:position])
        for at in range(gone, len(olds)):
            verdict = kinship(file, new, olds[at])
            skipped = [own for own in olds[gone:at] if not own[0].is_preamble]
            is_next = len(skipped) <= spare and not any(own[0].defines for own in skipped)
            if verdict is Kinship.REVISION and is_next and not (new[0].is_preamble and skipped):
                gone = at + 1
                used = position + 1
                doubt = None
                break
            is_far_twin = verdict is Kinship.REVISION and new[0].assigns
            if is_far_twin or (verdict is not Kinship.DISTINCT and not skipped):
                doubt = doubt or refusals.beside_or_instead(new[0], olds[at][0], olds[at][-1])
    if doubt:
        raise doubt
    return gone, used


def kinship(file: SourceFile, new: Statement, old: Statement) -> Kinship:
    """Whether a statement is a new version of another, or one more of its kind."""
    head = new[0]
    twin = old[0]
    if _bare(head.text) == _bare(twin.text) and len(new) == len(old) == 1:
        return Kinship.REVISION
    if head.is_comment and comments.wording(head.text) == twin.text:
        return Kinship.REVISION
    if head.is_comment != twin.is_comment or head.is_preamble != twin.is_preamble:
        return Kinship.DISTINCT
    new_words = words_of(new[:_COMPARED])
    old_words = words_of(old[:_COMPARED])
    likeness = file.likeness(new_words, old_words)
    if head.is_comment:
        below = file.lines[min(old[-1].index + 1, len(file.lines) - 1)]
        return _graded(likeness, 0.0, 0.15) if below.defines and _is_doc_comment(head) else _graded(likeness, 0.15, 0.4)
    series = _series(file, twin)
    nearest = max((file.likeness(new_words, words_of(other[:_COMPARED])) for other in series), default=0.0)
    bodies = zip(new[1:_COMPARED], old[1:_COMPARED], strict=False)
    same_body = len(new) > 1 and all(one.text == other.text for one, other in bodies)
    if head.defines and twin.defines and head.subject != twin.subject:
        return Kinship.UNCLEAR if same_body or likeness >= max(0.7, nearest + 0.15) else Kinship.DISTINCT

    is_only_one = all(other[0].subject != twin.subject for other in series)
    if head.subject and head.subject == twin.subject and is_only_one:
        return _of_one_subject(new, old, likeness)
    if head.assigns and twin.assigns and head.subject != twin.subject:
        return _of_two_names(head, twin, series)

    if head.opens and twin.opens and not same_body and file.likeness(head.words, twin.words) < 0.25:
        return Kinship.DISTINCT  # their bodies share only the usual words, as two error checks do
    if nearest >= likeness - 0.1 and (nearest >= 0.2 or likeness < 0.3):
        return Kinship.DISTINCT
    if nearest < 0.3 and _only_grows_or_recounts(new, old):
        return Kinship.REVISION
    if head.keyword != twin.keyword and head.opens == twin.opens:
        return _graded(likeness, 0.35, 0.8)
    if head.subject and twin.subject and head.subject != twin.subject:
        return _graded(likeness, 0.55, 0.85)
    is_same_element = head.text.startswith("<") and all(other[0].keyword != twin.keyword for other in series)
    return _graded(likeness, 0.0 if is_same_element and head.keyword == twin.keyword else 0.35, 0.8)


def _is_doc_comment(line: Line) -> bool:
    return line.text.startswith(("///", "/**"))


def _of_one_subject(new: Statement, old: Statement, likeness: float) -> Kinship:
    head = new[0]
    twin = old[0]
    if head.defines or " " in (head.subject or "") or _DECLARATION.match(head.text):
        return Kinship.REVISION
    if not head.assigns:  # two calls of one function
        return Kinship.REVISION if _only_grows_or_recounts(new, old) else _graded(likeness, 0.3, 0.75)
    reads_itself = [line.text.count(line.subject or "") > 1 and "=" in line.text for line in (head, twin)]
    if reads_itself[1] and not _only_grows_or_recounts(new, old):  # steps that follow one another
        return Kinship.UNCLEAR
    is_step = reads_itself[0] and re.search(rf"=.*(?<![\w.\"']){re.escape(head.subject or '')}\b", head.text)
    return Kinship.DISTINCT if is_step and not reads_itself[1] and likeness < 0.5 else Kinship.REVISION


def _of_two_names(head: Line, twin: Line, series: Sequence[Statement]) -> Kinship:
    """The same value under another name may be a renaming, unless such lines come in a row."""

    def value(line: Line) -> str:
        return line.text.partition(line.subject)[2] if line.subject else line.text

    is_shared = any(value(other[0]) == value(twin) for other in series)
    is_telling = len(WORD.findall(value(head))) > 1 or not (head.words - {head.subject or ""}).isdisjoint(twin.words)
    return Kinship.UNCLEAR if value(head) == value(twin) and is_telling and not is_shared else Kinship.DISTINCT


def _only_grows_or_recounts(new: Statement, old: Statement) -> bool:
    """Whether it has all of the old one's tokens, in order, but for numbers."""
    new_tokens, old_tokens = (
        _TOKEN.findall(_NUMBER.sub("0", " ".join(line.text for line in side[:_COMPARED]))) for side in (new, old)
    )
    remaining = iter(new_tokens)
    is_similar = 5 <= len(old_tokens) >= len(new_tokens) / 3 or new_tokens == old_tokens
    return is_similar and new[0].keyword == old[0].keyword and all(token in remaining for token in old_tokens)


def _series(file: SourceFile, line: Line) -> list[Statement]:
    """The statements on both sides of one."""
    before = statements_before(file.lines, 0, line.index, line.indent)
    after = statements_from(file.lines, line.index, len(file.lines))
    next(after, None)
    return [own for side in (before, after) for own, _ in zip(side, range(3), strict=False)]


def _graded(likeness: float, unclear_from: float, revision_from: float) -> Kinship:
    if likeness >= revision_from:
        return Kinship.REVISION
    return Kinship.UNCLEAR if likeness >= unclear_from else Kinship.DISTINCT


def _bare(text: str) -> str:
    return _TRAILING_COMMENT.sub("", text).rstrip(" ,")


def _are_siblings(line: Line, first: Line) -> bool:
    return line.parent is first.parent and line.indent == first.indent


def _goes_on(above: Line, below: Line) -> bool:
    is_adjacent = above.row + 1 == below.row and abs(above.indent - below.indent) <= 1
    return above.is_comment and below.is_comment and is_adjacent


class _Slice(Sequence[Line]):
    """A statement may be most of the file, so its lines are not copied."""

    def __init__(self, lines: Sequence[Line], start: int, stop: int) -> None:
        self._lines = lines
        self._indexes = range(start, stop)

    def __len__(self) -> int:
        return len(self._indexes)

    @overload
    def __getitem__(self, at: int) -> Line: ...

    @overload
    def __getitem__(self, at: slice) -> list[Line]: ...

    def __getitem__(self, at: int | slice) -> Line | list[Line]:
        if isinstance(at, slice):
            return [self._lines[index] for index in self._indexes[at]]
        return self._lines[self._indexes[at]]
