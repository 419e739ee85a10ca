"""The standard tasks, and their rows from a user's file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from unmask.errors import UnmaskError
from unmask.measure.files import read_file
from unmask.measure.sse import Json

_MAX_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Standard:
    """Where lm-evaluation-harness keeps a task, and which of its scores is ours."""

    folder: str
    task: str
    filter: str
    metric: str
    fields: dict[str, Any]  # that a row must have, with their types


STANDARD = {
    "gsm8k": Standard(
        "gsm8k", "gsm8k_cot_zeroshot", "flexible-extract", "exact_match", {"question": str, "answer": str | int}
    ),
    "ifeval": Standard(
        "ifeval",
        "ifeval",
        "none",
        "prompt_level_strict_acc",
        {"key": int, "prompt": str, "instruction_id_list": list[str], "kwargs": list[Json]},
    ),
    "humaneval": Standard(
        "humaneval", "humaneval_instruct", "none", "pass@1", {"prompt": str, "entry_point": str, "test": str}
    ),
    "mmlu-pro": Standard(
        "mmlu_pro",
        "mmlu_pro",
        "custom-extract",
        "exact_match",
        {"question": str, "options": list[str], "answer": str, "category": str},
    ),
    "aime": Standard("aime", "aime25", "none", "exact_match", {"problem": str, "answer": str | int}),
}


def read_rows(path: Path, standard: Standard) -> list[Json]:
    """JSON Lines or one JSON list, with the data set's own field names in any letter case."""
    text = read_file(path, _MAX_FILE_BYTES)
    remedy = f"write one object a line, with {', '.join(standard.fields)}"
    if text.lstrip().startswith("["):
        records = {f"Row {n} of {path}": row for n, row in enumerate(_parsed(text, str(path), remedy), 1)}
    else:
        lines = {f"Line {n} of {path}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
        records = {place: _parsed(line.strip(), place, remedy) for place, line in lines.items()}
    if not records:
        raise UnmaskError(f"{path} holds no rows; {remedy}.")
    types: dict[str, TypeAdapter[object]] = {name: TypeAdapter(kind) for name, kind in standard.fields.items()}
    rows: list[Json] = []
    for place, record in records.items():
        given = {name.strip().lower(): value for name, value in record.items()} if isinstance(record, dict) else {}
        rows.append({})
        for name, kind in types.items():
            try:
                value = kind.validate_python(given.get(name))
            except ValidationError:
                raise UnmaskError(f"{place} has no valid {name!r}; {remedy}.") from None
            rows[-1][name] = str(value) if name == "answer" else value
    return rows


def _parsed(text: str, place: str, remedy: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # half of a surrogate pair is not text
    except (ValueError, RecursionError) as error:
        raise UnmaskError(f"{place} is not valid JSON; {remedy}.") from error
    return value
