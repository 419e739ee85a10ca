"""Knows a marker by what it does: a new comment that stands where the file's code is missing means that code."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unmask.cancellation import check_cancelled
from unmask.editing.merging import comments, refusals
from unmask.editing.merging.anchors import Anchor, fresh_lines, match
from unmask.editing.merging.hunks import Hunk, Marker, Piece, hunks_in
from unmask.editing.merging.lines import Line, words_of
from unmask.editing.merging.refusals import UnclearUpdateError
from unmask.editing.merging.source import SourceFile

_COMPARED = 60  # lines of a gap


@dataclass(frozen=True)
class Doubt:
    """A comment that could stand for code, or just explain some."""

    comment: str
    is_marker: bool  # how the merge reads it
    refusal: UnclearUpdateError  # for when a second opinion differs


def cut_at_asides(file: SourceFile, pieces: Sequence[Piece]) -> tuple[list[Piece], list[Doubt]]:
    doubts: list[Doubt] = []
    cuts = {}
    for hunk in hunks_in(pieces):
        if any(_words(file, line) is not None for line in hunk.lines):
            anchors = match(file, hunk, range(len(file.lines))).anchors
            fresh = fresh_lines(file, hunk)
            gaps = [_Gap(file, hunk, *pair) for pair in itertools.pairwise([None, *anchors, None])]
            cuts[hunk] = hunk.cut(dict(found for gap in gaps for found in gap.markers(fresh, doubts)))
    return [
        own for piece in pieces for own in (cuts.get(piece, [piece]) if isinstance(piece, Hunk) else [piece])
    ], doubts


def _words(file: SourceFile, line: Line) -> str | None:
    """Those of a comment that the file lacks."""
    return None if file.with_text(line.text) else comments.wording(line.text)


def _end_of_closed_block(file: SourceFile, above: Anchor, news: Sequence[Line]) -> int | None:
    """If the hunk ends by closing a block that holds its last anchor, the index of that block's closer in the file."""
    if not news or not news[-1].is_bare:
        return None
    blocks = zip(above.new.ancestors(), above.old.ancestors(), strict=False)
    block = next((old for new, old in blocks if new is news[-1].parent), None)
    # A label such as `private:` has no closer of its own.
    return next((old.end - 1 for old in block.ancestors() if file.lines[old.end - 1].closes), None) if block else None


class _Gap:
    """What a hunk and the file have between two anchors, or between an anchor and the hunk's edge."""

    def __init__(self, file: SourceFile, hunk: Hunk, above: Anchor | None, below: Anchor | None) -> None:
        self._file = file
        self._hunk = hunk
        self._above = above
        self._below = below
        self._news = hunk.lines[above.new.index + 1 if above else 0 : below.new.index if below else None]
        start = above.old.index + 1 if above else 0
        stop = below.old.index if below else _end_of_closed_block(file, above, self._news) if above else None
        self._is_inner = above is not None and stop is not None  # the file's lines in it are all meant by it
        if stop is None:
            stop = start + _COMPARED
        self._olds = file.lines[start if above else max(0, stop - _COMPARED) : stop]
        self._code = [line for line in self._news[:_COMPARED] if not line.is_comment and not line.is_bare]
        self._missing = [line for line in self._olds if not line.is_comment and not line.is_bare]

    def markers(self, fresh: set[Line], doubts: list[Doubt]) -> Iterator[tuple[int, Marker]]:
        if not self._missing:
            return
        for is_comment, group in itertools.groupby(self._news, lambda line: _words(self._file, line) is not None):
            for run in _paragraphs(list(group)) if is_comment else ():
                check_cancelled()
                is_whole_body = run[0].parent is not None and run[0].parent.end - run[0].parent.index <= len(run) + 2
                if (run[0] not in fresh or is_whole_body) and (marker := self._marker(run, doubts)):
                    yield from ((line.index, marker) for line in run)

    def _marker(self, run: Sequence[Line], doubts: list[Doubt]) -> Marker | None:
        comment = run[0]
        words = " ".join(_words(self._file, line) or "" for line in run[:_COMPARED])
        if self._repeats_the_file(run):
            return None
        lines = self._hunk.lines
        under = lines[run[-1].index + 1] if run[-1].index + 1 < len(lines) else None
        stands_alone = under is None or under.closes or under.indent < comment.indent or under.row > run[-1].row + 1
        heads_old_code = self._below is not None and under is self._below.new
        is_inner = self._is_inner
        marker = Marker(comment.indent)
        refusal = refusals.vague_comment(comment.text, self._missing[0], self._missing[-1])

        if comments.says_removed(words) or (comments.asks_removal(words) and (stands_alone or is_inner)):
            return Marker(comment.indent, words) if stands_alone or heads_old_code else None
        if comments.says_kept(words):
            is_marker = stands_alone or heads_old_code or not self._rewrites_all()
            if not (stands_alone or (heads_old_code and is_inner)):
                doubts.append(Doubt(comment.text, is_marker, refusal))
            return marker if is_marker else None
        is_hinted = comments.hints_kept(words)
        if stands_alone:
            if not self._has_room(run) or (self._rewrites_all() and not is_hinted):
                return None
            if comments.says_empty(words):
                raise refusal
            if self._code and not is_hinted and under and not under.closes and under.indent == comment.indent:
                is_marker = is_inner and not any(line.defines for line in self._code)
                doubts.append(Doubt(comment.text, is_marker or not self._heads_a_section(run), refusal))
                return marker if doubts[-1].is_marker else None
            return marker
        if is_inner and (not self._code or self._revises_only_others(run)):
            if not is_hinted:
                doubts.append(Doubt(comment.text, True, refusal))
            return marker
        if is_inner and not self._rewrites_all():
            is_marker = is_hinted or len(self._missing) > len(self._code)
            if is_marker and not is_hinted and self._share_rewritten() >= 0.3:  # a small model cannot tell either
                raise refusal
            doubts.append(Doubt(comment.text, is_marker, refusal))
            return marker if is_marker else None
        if not is_inner and comments.is_terse_hint(words):
            doubts.append(Doubt(comment.text, True, refusal))
            return marker
        return None

    def _repeats_the_file(self, run: Sequence[Line]) -> bool:
        """Whether it is the file's code commented out, or a new version of the file's comment."""
        olds = self._olds[:_COMPARED]
        texts = {line.text for line in olds}
        if any((comments.wording(line.text) or "").strip() in texts for line in run):
            return True
        words = words_of(run[:_COMPARED])
        return any(old.is_comment and self._file.likeness(words, old.words) >= 0.5 for old in olds)

    def _rewrites_all(self) -> bool:
        """Whether the gap's new code accounts for what is missing."""
        return self._is_inner and self._share_rewritten() >= 0.6

    def _share_rewritten(self) -> float:
        return self._file.share(words_of(self._missing[:_COMPARED]), words_of(self._code))

    def _revises_only_others(self, run: Sequence[Line]) -> bool:
        """Whether the gap's code is the file's, line for line, but for lines that are missing at the comment."""
        above = [line for line in self._code if line.index < run[0].index]
        below = self._code[len(above) :]
        pairs = [*zip(above, self._missing, strict=False), *zip(below[::-1], self._missing[::-1], strict=False)]
        is_revised = all(self._file.likeness(new.words, old.words) >= 0.6 for new, old in pairs)
        return is_revised and len(self._missing) > len(self._code)

    def _has_room(self, run: Sequence[Line]) -> bool:
        """Whether there is code that the comment could stand for, which no other marker does."""
        if self._is_inner:
            return True
        is_first = run[0].index == 0
        is_last = run[-1].index + 1 == len(self._hunk.lines)
        if is_first and self._hunk.before:
            return comments.hints_kept(run[0].text)
        if is_last and self._hunk.after:
            return self._hunk.after[0].indent < run[0].indent or comments.hints_kept(run[0].text)
        return True

    def _heads_a_section(self, run: Sequence[Line]) -> bool:
        """Whether it follows new code, and so can hardly stand for the code before that."""
        return bool(self._code) and self._code[0].index < run[0].index < self._code[-1].index


def _paragraphs(lines: Sequence[Line]) -> Iterator[Sequence[Line]]:
    start = 0
    for at in range(1, len(lines) + 1):
        if at == len(lines) or lines[at].row > lines[at - 1].row + 1 or lines[at].indent != lines[at - 1].indent:
            yield lines[start:at]
            start = at
