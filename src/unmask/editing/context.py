"""Fits the code around a place into a prompt."""

from collections.abc import Sequence

from unmask.frontend.runtime import Runtime

DROPPED = "Far context was left out: the model read as much as its context holds."

_SLACK = 8  # a text that has been cut may take a few more tokens than it did inside the whole
_LONGEST_USUAL_TOKEN = 16


def nearest(runtime: Runtime, before: str, after: str, room: int) -> tuple[str, str]:
    """The end of `before` and the start of `after` that take `room` tokens together, in whole lines if possible."""
    tokenizer = runtime.tokenizer
    reach = max(room, 1) * _LONGEST_USUAL_TOKEN
    behind = tokenizer.encode_text(before[-reach:])
    ahead = tokenizer.encode_text(after[:reach])
    if len(behind) + len(ahead) <= room and max(len(before), len(after)) <= reach:
        return before, after
    room = max(0, room - _SLACK)
    kept_ahead = min(len(ahead), max(room // 4, room - len(behind)))
    kept_behind = min(len(behind), room - kept_ahead)

    if kept_behind < len(behind) or len(before) > reach:
        length = len(tokenizer.decode(behind[len(behind) - kept_behind :], controls=True).lstrip("\ufffd"))
        # Cutting at a round offset gives the next keystroke's prompt the same start, which the cache then has.
        step = 1 << (length // 16).bit_length()
        before = before[max(0, -((length - len(before)) // step) * step) :]
        before = before.partition("\n")[2] or before
    if kept_ahead < len(ahead) or len(after) > reach:
        after = after[: len(tokenizer.decode(ahead[:kept_ahead], controls=True).rstrip("\ufffd"))]
        after = after[: after.rfind("\n") + 1] or after
    return before, after


def unix(text: str) -> str:
    """Models have seen little else."""
    return text.replace("\r\n", "\n")


def newline_of(text: str) -> str:
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def question(runtime: Runtime, turns: Sequence[str], answer: str) -> list[int]:
    """A chat whose answer has begun. A model with no chat template reads it as one document."""
    tokenizer = runtime.tokenizer
    if tokenizer.template.exists:
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        return runtime.encode_chat(messages) + tokenizer.encode_text(answer)
    return opening(runtime) + tokenizer.encode_text("\n\n".join([*turns, answer]))


def opening(runtime: Runtime) -> list[int]:
    """What the tokenizer puts before any text."""
    first = runtime.tokenizer.encode("a")[:1]
    return first if runtime.tokenizer.control_tokens.issuperset(first) else []
