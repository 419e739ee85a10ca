import sys
import threading

from unmask.cli import options
from unmask.text.files import read_text

_MOST_INPUT_BYTES = 16 << 20


def piped_text() -> str:
    """All of standard input, unless that is the keyboard."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    # A parent that leaves its pipe open would otherwise look like a hang.
    notice = threading.Timer(3, options.say, ["Waiting for standard input to end; close it if there is none."])
    notice.start()
    try:
        return read_text(sys.stdin.buffer, "The input", _MOST_INPUT_BYTES).strip("\n")
    finally:
        notice.cancel()
