import sys
import threading

from unmask.progress import say
from unmask.text.files import read_text

_MAX_INPUT_BYTES = 16 << 20
_SILENT_S = 1


def piped_text() -> str:
    """All of standard input, however long it takes, unless that is the keyboard."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    notice = threading.Timer(_SILENT_S, say, ["Waiting for standard input to end."])
    if sys.stderr.isatty():
        notice.start()
    try:
        return read_text(sys.stdin.buffer, "The input", _MAX_INPUT_BYTES).strip("\n")
    finally:
        notice.cancel()
