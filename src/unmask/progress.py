"""Tells the user about slow work, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_LOG_EVERY_S = 10


def say(*lines: str) -> None:
    """Standard output is kept for results."""
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def gigabytes(size: float) -> str:
    return f"{size / 2**30:.1f} GB"


@contextlib.contextmanager
def showing_bytes(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields what to call with each further count of bytes. A terminal gets a bar, and a log a line now and then."""
    from rich.console import Console  # not above: `unmask list` would wait for it
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(True), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task_id = progress.add_task(title, total=total, completed=done)
        [task] = progress.tasks
        logged_at = time.monotonic()

        def advance(count: int) -> None:
            nonlocal logged_at
            progress.advance(task_id, count)
            if progress.disable and task.time_remaining and time.monotonic() - logged_at >= _LOG_EVERY_S:
                say(f"{title}: {gigabytes(task.completed)} of {gigabytes(total)}, {task.time_remaining:.0f} s left")
                logged_at = time.monotonic()

        yield advance
