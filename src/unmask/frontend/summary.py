"""Has the model sum up its own reasoning, and holds the reply back until it has."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from unmask.frontend.deltas import Delta, End, reply_in
from unmask.frontend.interface import Notify, Prepared, Running
from unmask.reply import Reply


@dataclass(frozen=True)
class PreparedWithSummary:
    answer: Prepared
    prepare_summary: Callable[[str], Prepared]  # from the text of the reasoning

    def start(self, notify: Notify) -> Running:
        return _RunningWithSummary(self, notify)


class _RunningWithSummary:
    def __init__(self, prepared: PreparedWithSummary, notify: Notify) -> None:
        self._prepare_summary = prepared.prepare_summary
        self._notify = notify
        self._answer = prepared.answer.start(notify)
        self._reply: Reply | None = None
        self._cancelled = False
        self._summary: Running | None = None

    def drain(self) -> list[Delta]:
        if self._summary and self._reply:
            summary = reply_in(self._summary.drain())
            return [End(replace(self._reply, reasoning_summary=summary.text.strip()))] if summary else []
        deltas = self._answer.drain()
        self._reply = reply_in(deltas)
        if self._reply is None or not self._reply.reasoning_content or self._cancelled:
            return deltas
        self._summary = self._prepare_summary(self._reply.reasoning_content).start(self._notify)
        return deltas[:-1]

    def cancel(self) -> None:
        self._cancelled = True
        self._answer.cancel()
        if self._summary:
            self._summary.cancel()
