"""The standard tasks, and their rows from a user's file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from unmask.measure.quality.task import as_number
from unmask.measure.records import FileRow, read_rows
from unmask.measure.sse import Json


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
        "gsm8k", "gsm8k_cot_zeroshot", "flexible-extract", "exact_match", {"question": str, "answer": str | int | float}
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
    "aime": Standard("aime", "aime25", "none", "exact_match", {"problem": str, "answer": str | int | float}),
}


def read_dataset(path: Path, standard: Standard) -> list[Json]:
    """The rows of a file, which has the data set's own field names in any letter case."""
    types: dict[str, TypeAdapter[Any]] = {name: TypeAdapter(kind) for name, kind in standard.fields.items()}
    records = []
    for row in read_rows(path, key_columns=list(standard.fields)):
        record = {}
        for name, kind in types.items():
            value = row.fields.get(name)
            is_blank = isinstance(value, str) and not value.strip()
            try:
                record[name] = kind.validate_python(None if is_blank else value)
            except ValidationError:
                raise row.error(f"has no valid {name!r}; each row needs {', '.join(standard.fields)}") from None
        if "options" in record:
            record["answer"] = record["answer"].strip().upper()
        elif "answer" in record:
            record["answer"] = _final_number(str(record["answer"]), row)
        records.append(record)
    return records


def _final_number(reference: str, row: FileRow) -> str:
    """In the one spelling that the harness, which compares text, takes from an answer."""
    final = reference.rpartition("####")[2].strip().removeprefix("$").removesuffix(".")
    number = as_number(re.sub(r"^0+(?=\d)", "", final))  # AIME writes 070
    if number is None:
        raise row.error(f"has the answer {final!r:.60}, which is not a number like 1100, alone or after ####")
    if row.separator == ";" and re.fullmatch(r"\d+[.,]\d{3}", final):
        raise row.error(f"has the answer {final!r}, whose separator may be a decimal mark or not; leave it out")
    return f"{number.normalize():f}"
