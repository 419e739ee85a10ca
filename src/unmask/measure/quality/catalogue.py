"""From the names on a command line to tasks. Whatever a task lacks is reported before any request is sent."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.measure.quality import pages, writing
from unmask.measure.quality.standard import STANDARD
from unmask.measure.quality.task import EvalTask, require

_WRITING = {"story": writing.story, "wifi": writing.wifi, "returns": writing.returns}
_RUN_CODE = ("humaneval", *pages.NAMES)
_NAMES = (*STANDARD, *_WRITING, *pages.NAMES, "chess", "chess-legal")


def open_tasks(
    specs: Sequence[str], limit: int | None, run_code: bool, say: Callable[[str], None]
) -> list[EvalTask[Any]]:
    files: dict[str, Path | None] = {}
    for spec in specs:
        name, _, file = spec.partition("=")
        name = name.strip().lower().replace("_", "-")
        if name not in (*_NAMES, "suite"):
            raise UnmaskError(f"There is no task {name!r:.60}; choose from suite, {', '.join(_NAMES)}.")
        if file and name not in STANDARD:
            raise UnmaskError(f"{name} takes no file; leave it out.")
        if name in _RUN_CODE and not run_code:
            raise UnmaskError(f"{name} runs code that the model writes; allow that with --run-code.")
        if name in STANDARD and name in files:
            raise UnmaskError(f"{name} is named twice; score each of its files in a run of its own.")
        if name != "suite":
            files[name] = Path(file).expanduser() if file else None
        elif run_code:
            files |= dict.fromkeys([*_WRITING, *pages.NAMES])
        else:
            files |= dict.fromkeys(_WRITING)
            say(f"Leaving out {', '.join(pages.NAMES)}: they run code that the model writes, which needs --run-code.")
    return [_open(name, file, limit) for name, file in files.items()]


def _open(name: str, file: Path | None, limit: int | None) -> EvalTask[Any]:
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
