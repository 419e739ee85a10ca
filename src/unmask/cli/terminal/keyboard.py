"""Reads the user's messages, with line editing and a history that outlives the chat."""

import contextlib

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from unmask import system

_HISTORY_FILE = "chat-history-1"


class Keyboard:
    def __init__(self) -> None:
        self._session: PromptSession[str] = PromptSession([("bold", "> ")], history=open_history())

    def read(self, begun: str) -> str | None:
        """A message, or None at the end of input. Ctrl-C drops the line."""
        while True:
            try:
                return self._session.prompt(default=begun)
            except KeyboardInterrupt:
                begun = ""
            except EOFError:
                return None


def open_history() -> History:
    with contextlib.suppress(OSError):
        path = system.home() / _HISTORY_FILE
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        return FileHistory(path)
    return InMemoryHistory()
