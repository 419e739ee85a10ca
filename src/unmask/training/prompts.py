"""The prompts that training text answers: from a user's file, or written by the model itself."""

import codecs
import json
import random
from collections import Counter
from pathlib import Path

from unmask.errors import UnmaskError

MOST_FILE_BYTES = 256 << 20
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")


def read_prompts(path: Path) -> list[str]:
    """Reads JSON Lines with a `prompt` field, or text with one prompt a line, and shuffles them.

    If lines name a `source`, a large source is drawn on more than a small one, but only by the square root.
    """
    lines = [(number, line.strip()) for number, line in enumerate(_read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise UnmaskError(f"{path} holds no prompts; write one on each line.")
    if path.suffix.lower() in _JSON_SUFFIXES or lines[0][1].startswith('{"'):
        source_of = dict(_parse(line, f"Line {number} of {path}") for number, line in lines)
    else:
        source_of = {line: "" for _, line in lines}
    if len(source_of) < 2:
        raise UnmaskError(f"{path} holds only one prompt, which would be held out; add more.")
    sizes, shuffle = Counter(source_of.values()), random.Random(0)
    return sorted(source_of, key=lambda prompt: shuffle.random() * sizes[source_of[prompt]] ** 0.5)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise UnmaskError(f"Cannot read {path} ({error.strerror}); check the path given to --prompts.") from error
    if len(data) > MOST_FILE_BYTES:
        raise UnmaskError(f"{path} is larger than {MOST_FILE_BYTES >> 20} MB; use a part of it.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnmaskError(f"Line {line} of {path} is not UTF-8; save the file in that encoding.") from error
    if "\0" in text:
        raise UnmaskError(f"{path} is not UTF-8 text; save it in that encoding.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(line: str, place: str) -> tuple[str, str]:
    remedy = 'write one object a line, like {"prompt": "..."}'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UnmaskError(f"{place} is not valid JSON; {remedy}.") from error
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    prompt = fields.get("prompt", record)
    if not isinstance(prompt, str) or not prompt.strip():
        raise UnmaskError(f"{place} has no prompt; {remedy}.")
    return prompt.encode(errors="replace").decode(), str(fields.get("source", ""))
