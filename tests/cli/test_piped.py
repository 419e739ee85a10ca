"""Standard input is waited for, as `cat` does."""

import io
import os
import sys
import threading

import pytest

from unmask.cli.terminal import piped


@pytest.mark.parametrize("on_a_terminal", [True, False])
def test_slow_input_is_read_whole_and_a_terminal_is_told_why_nothing_happens(on_a_terminal, monkeypatch):
    reading, writing = os.pipe()
    said = io.StringIO()
    said.isatty = lambda: on_a_terminal

    def write_late():
        with os.fdopen(writing, "w") as pipe:
            pipe.write("late notes\n")

    with os.fdopen(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "stderr", said)
        monkeypatch.setattr(piped, "_SILENT_S", 0)
        threading.Timer(0.5, write_late).start()
        assert piped.piped_text() == "late notes"
    assert ("Waiting for standard input" in said.getvalue()) == on_a_terminal
