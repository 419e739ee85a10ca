"""Why a merge is refused. Each message names the lines, and says what to add to the update."""

from collections.abc import Sequence

from unmask.editing.merging.lines import Line
from unmask.errors import RequestError

_CONTEXT = "Add an unchanged line or two before and after the change."
_MARKER = 'Add a "... existing code ..." comment'


class UnclearUpdateError(RequestError):
    def __init__(self, problem: str, remedy: str = _CONTEXT) -> None:
        super().__init__(f"The update is unclear: {problem}. {remedy}", "messages", "unclear_update")


def no_place(new: Line) -> UnclearUpdateError:
    return UnclearUpdateError(f"nothing says where {quoted(new)} goes")


def two_places(new: Line, one: Line, other: Line) -> UnclearUpdateError:
    first, second = sorted((one.row + 1, other.row + 1))
    problem = f"{quoted(new)} fits both at line {first} and at line {second}"
    return UnclearUpdateError(problem, "Add unchanged lines around it that only one of those places has.")


def beside_or_instead(new: Line, first: Line, last: Line | None = None) -> UnclearUpdateError:
    return UnclearUpdateError(f"{quoted(new)} may replace {numbered(first, last)}, or come beside that")


def kept_or_deleted(first: Line, last: Line) -> UnclearUpdateError:
    remedy = f"{_MARKER} to keep that, or show the unchanged lines before and after it, side by side, to delete it."
    return UnclearUpdateError(f"it leaves out {numbered(first, last)}", remedy)


def still_used(gone: Line, use: Line) -> UnclearUpdateError:
    problem = f"it leaves out {numbered(gone)}, which {numbered(use)} still uses"
    return UnclearUpdateError(problem, f"{_MARKER} to keep that, or one that says it was removed.")


def vague_comment(comment: str, first: Line, last: Line) -> UnclearUpdateError:
    problem = f"the comment {_cut(comment)} may or may not stand for {numbered(first, last)}"
    return UnclearUpdateError(problem, f"{_MARKER} to keep that, or one that says it was removed.")


def vague_removal(comment: str) -> UnclearUpdateError:
    remedy = "Show the unchanged lines before and after what is to go, side by side."
    return UnclearUpdateError(f"the comment {_cut(comment)} does not say which lines to delete", remedy)


def abridged_line(new: Line) -> UnclearUpdateError:
    return UnclearUpdateError(f"{quoted(new)} seems to be abridged", "Write that code out in full.")


def other_indentation(new: Line, old: Line) -> UnclearUpdateError:
    remedy = "Indent unchanged lines as the file does, and show one before and after the change."
    return UnclearUpdateError(f"{quoted(new)} is indented otherwise than line {old.row + 1}", remedy)


def new_or_context(old: Line) -> UnclearUpdateError:
    return UnclearUpdateError(f"{quoted(old)} may be new, or be line {old.row + 1} after a deletion")


def shown_twice(old: Line) -> UnclearUpdateError:
    return UnclearUpdateError(f"two of its parts overlap at {numbered(old)}", "Join them into one.")


def moved(new: Line, old: Line) -> UnclearUpdateError:
    remedy = "To move code, show both places, each with the unchanged lines before and after it."
    return UnclearUpdateError(f"{quoted(new)} is not where the file has it, at line {old.row + 1}", remedy)


def endless_block(header: Line) -> UnclearUpdateError:
    return UnclearUpdateError(f"nothing says which lines go inside {quoted(header)}", "Write that block out in full.")


def changes_nothing(closer: Line, old: Line) -> UnclearUpdateError:
    problem = f"it changes nothing at line {old.row + 1}, unless {quoted(closer)} ends an earlier block"
    return UnclearUpdateError(problem, "Add the unchanged line before that one.")


def broken(quality: str, row: int, merged: Sequence[str]) -> UnclearUpdateError:
    row = max(0, min(row, len(merged) - 1))
    text = _cut(merged[row].strip()) if merged else "nothing"
    problem = f"the file would no longer be {quality}, from its new line {row + 1} ({text})"
    return UnclearUpdateError(problem, "Check the update's syntax. Add an unchanged line before and after each change.")


def quoted(line: Line) -> str:
    return _cut(line.text)


def numbered(first: Line, last: Line | None = None) -> str:
    if last is None or last is first:
        return f"line {first.row + 1} ({quoted(first)})"
    return f"lines {first.row + 1} to {last.row + 1} (from {quoted(first)})"


def _cut(text: str) -> str:
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"
