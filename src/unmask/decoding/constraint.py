"""What may come next in an answer. Grammars, penalties and reasoning budgets reach a decoder only in this form."""

from collections.abc import Collection

from unmask.backends.interface import LogitsRequest


class Constraint:
    """The rules after one particular text. A constraint never changes, so each node of a draft can hold its own.

    This one allows anything, up to an end token.
    """

    finished = False  # the text has ended. An end token alone does not say so: it may close only the reasoning
    thinking = False  # the next token may be reasoning

    def __init__(self, end_tokens: Collection[int] = ()) -> None:
        self.end_tokens = end_tokens

    def allows(self, token: int) -> bool:
        return True

    def after(self, token: int) -> "Constraint":
        """The constraint for the text with one more token, which must be allowed."""
        return FINISHED if token in self.end_tokens else self

    def forced(self) -> int | None:
        """The next token, if only one is allowed."""
        return None

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        """Adds the mask and the bias under which the next token must be picked."""
        return wanted

    def is_thought(self, token: int) -> bool:
        """Whether that token, coming next, belongs to the reasoning rather than the answer."""
        return False


FINISHED = Constraint()
FINISHED.finished = True
