"""The files that a run writes. None takes the place of another without `--overwrite`."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from unmask.errors import UnmaskError
from unmask.measure import tables
from unmask.measure.results import Result
from unmask.measure.sse import Json
from unmask.storage import replacing


def csv_beside(out: Path) -> Path:
    return out.with_suffix(".csv")


def check_destination(out: Path, kind: str, inputs: Iterable[Path]) -> None:
    """What even `--overwrite` does not allow."""
    if out.is_dir() or out.suffix.lower() == ".csv":
        raise UnmaskError(f"--out must name the {kind} file; the CSV is written beside it.")
    for path in inputs:
        if any(own.exists() and path.exists() and own.samefile(path) for own in (out, csv_beside(out))):
            raise UnmaskError(f"{path} is an input, and would be written over; choose another --out.")


def refuse_to_replace(paths: Sequence[Path]) -> None:
    existing = [str(path) for path in paths if path.exists()]
    if existing:
        raise UnmaskError(f"This would replace {' and '.join(existing)}; choose another --out, or add --overwrite.")


@contextlib.contextmanager
def reserved(out: Path) -> Iterator[None]:
    """Keeps a second run from the same files while this one lasts."""
    path = csv_beside(out).with_suffix(".csv.lock")  # two results of one stem share the CSV
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UnmaskError(f"Another run is writing {out}; choose another --out.") from None
    except OSError as error:
        raise UnmaskError(f"Cannot write {out} ({error.strerror}); choose another --out.") from error
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            path.unlink()


def save(result: Result, out: Path) -> None:
    with replacing(out) as file:
        file.write(json.dumps(result.model_dump(mode="json"), indent=1).encode() + b"\n")
    tables.write_csv(csv_beside(out), _records(result))


def _records(result: Result) -> list[Json]:
    """Each row says when and where it was measured, since a spreadsheet may hold the rows of many runs."""
    run = {"run": result.run, "date": result.date.isoformat()}
    where = {own.name: {"url": own.url, "hardware": own.hardware} for own in result.endpoints}
    return [tables.flattened(row) | run | where[row.name] for row in result.rows]
