"""From the names on a command line to tasks. Whatever a task lacks is reported before any request is sent."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.measure.quality import pages, sandbox, writing
from unmask.measure.quality.standard import STANDARD
from unmask.measure.quality.task import EvalTask, require
from unmask.measure.quality.user_tasks import TaskFile
from unmask.progress import say

_WRITING = {"story": writing.story, "wifi": writing.wifi, "returns": writing.returns}
_RUN_CODE = ("humaneval", *pages.NAMES)
_NAMES = (*STANDARD, *_WRITING, *pages.NAMES, "chess", "chess-legal")


def files_in(specs: Sequence[str]) -> list[Path]:
    return [file for _, file in map(_parse, specs) if file]


def open_tasks(specs: Sequence[str], limit: int | None, run_code: bool) -> list[EvalTask[Any]]:
    wanted: list[tuple[str | None, Path | None]] = []
    for name, file in map(_parse, specs):
        if name in _RUN_CODE and not run_code:
            raise UnmaskError(f"{name} runs code that the model writes; allow that with --run-code.")
        if name != "suite":
            wanted.append((name, file))
            continue
        wanted += [(own, None) for own in _WRITING]
        if run_code:
            wanted += [(own, None) for own in pages.NAMES]
        else:
            say(f"Leaving out {', '.join(pages.NAMES)}: they run code that the model writes, which needs --run-code.")
    tasks: dict[str, EvalTask[Any]] = {}
    for name, file in dict.fromkeys(wanted):
        task = _open(name, file, limit)
        if task.name in tasks:
            raise UnmaskError(f"{task.name} is named twice; score each of its files in a run of its own.")
        tasks[task.name] = task
    return list(tasks.values())


def _parse(spec: str) -> tuple[str | None, Path | None]:
    """A task's name and its file. The user's own tasks have only a file."""
    name, _, file = spec.partition("=")
    name = name.strip().lower().replace("_", "-")
    if name in (*_NAMES, "suite"):
        if file and name not in STANDARD:
            raise UnmaskError(f"{name} takes no file; leave it out.")
        return name, Path(file).expanduser() if file else None
    if not os.path.exists(os.path.expanduser(spec)):  # noqa: PTH110, PTH111
        raise UnmaskError(f"There is no file or task {spec!r:.200}; the tasks are suite, {', '.join(_NAMES)}.")
    return None, Path(spec).expanduser()


def _open(name: str | None, file: Path | None, limit: int | None) -> EvalTask[Any]:
    if name is None:
        assert file
        return TaskFile(file)
    if name == "humaneval":
        sandbox.check()
    if name in _WRITING:
        return _WRITING[name]()
    if name in pages.NAMES:
        return pages.Pages(name)
    if name in STANDARD:
        require("lm_eval", "measure", name)
        from unmask.measure.quality.harness import Harness

        return Harness(name, file, limit)
    require("chess", "chess", name)
    from unmask.measure.quality.games import Chess, LegalChess

    return Chess() if name == "chess" else LegalChess()
