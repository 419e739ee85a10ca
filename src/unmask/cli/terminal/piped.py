import contextlib
import select
import sys

from unmask.cli import options
from unmask.text.files import read_text

_MAX_INPUT_BYTES = 16 << 20
_PATIENCE_S = 3


def piped_text(optional: bool = False) -> str:
    """All of standard input, unless that is the keyboard. Many parents leave a pipe open and never write to it."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if _is_silent():
        if optional:
            options.say(f"Nothing came on standard input in {_PATIENCE_S} s; to wait for it, pipe the prompt in too.")
            return ""
        options.say("Waiting for standard input.")
    return read_text(sys.stdin.buffer, "The input", _MAX_INPUT_BYTES).strip("\n")


def _is_silent() -> bool:
    with contextlib.suppress(OSError):  # Windows cannot watch a pipe
        return not select.select([sys.stdin], [], [], _PATIENCE_S)[0]
    return False
