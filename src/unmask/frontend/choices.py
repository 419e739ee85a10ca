"""The answers to one request, read together."""

from collections.abc import Sequence

from unmask.frontend.deltas import Delta, reply_in
from unmask.frontend.interface import Notify, Prepared, Running
from unmask.reply import Reply


class Choices:
    def __init__(self, prepared: Sequence[Prepared], notify: Notify) -> None:
        """Starts one answer for each entry."""
        self._running: dict[int, Running] = {}
        self._ended: dict[int, Reply] = {}
        self.replies: list[Reply] = []  # empty until all have ended
        try:
            for index, request in enumerate(prepared):
                self._running[index] = request.start(notify)
        except BaseException:
            self.cancel()
            raise

    def drain(self) -> dict[int, list[Delta]]:
        """The news of each answer that has some, by its index."""
        news = {}
        for index, running in list(self._running.items()):
            if deltas := running.drain():
                news[index] = deltas
            if reply := reply_in(deltas):
                self._ended[index] = reply
                del self._running[index]
        if not self._running:
            self.replies = [reply for _, reply in sorted(self._ended.items())]
        return news

    def cancel(self) -> None:
        for running in list(self._running.values()):
            running.cancel()
