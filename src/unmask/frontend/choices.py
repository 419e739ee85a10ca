"""The `n` answers to one request, read together."""

import dataclasses
from collections.abc import Sequence

from unmask.reply import Chunk, Reply, Running, Start, Wake


class Choices:
    def __init__(self, starts: Sequence[Start], wake: Wake) -> None:
        self._running: dict[int, Running] = {}
        self._ended: dict[int, Reply] = {}
        self.replies: list[Reply] = []  # empty until all have ended
        try:
            for index, start in enumerate(starts):
                self._running[index] = start(wake)
        except BaseException:
            self.cancel()
            raise

    def drain(self) -> list[tuple[Chunk, Reply | None]]:
        """The news of each answer that has some."""
        news = []
        for index, running in list(self._running.items()):
            chunk, reply = running.drain()
            if chunk or reply:
                news.append((dataclasses.replace(chunk, index=index), reply))
            if reply:
                self._ended[index] = reply
                del self._running[index]
        if not self._running:
            self.replies = [reply for _, reply in sorted(self._ended.items())]
        return news

    def cancel(self) -> None:
        for running in list(self._running.values()):
            running.cancel()
