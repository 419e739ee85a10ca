"""Shows how far a run is: a live bar in a terminal, a line now and then in a log."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LOG_EVERY_S = 30


class Display:
    def __init__(self, budget_s: float | None, silent: bool) -> None:
        self._budget_s = budget_s
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=silent)
        columns = (BarColumn(bar_width=20), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("Starting", total=budget_s)
        self._logged = ("", 0.0)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def say(self, message: str) -> None:
        self._console.print(message)

    def show(self, phase: str, spent_s: float, detail: str) -> None:
        line = f"{phase}: {detail}"
        if self._budget_s:
            line += f"; {timedelta(seconds=round(max(0, self._budget_s - spent_s)))} left"
        self._bar.update(self._task, completed=spent_s, description=line)
        if self._bar.disable and (phase != self._logged[0] or time.monotonic() - self._logged[1] > _LOG_EVERY_S):
            self._logged = (phase, time.monotonic())
            self.say(line)
