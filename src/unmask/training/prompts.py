"""A user's files of prompts and of conversations, checked whole before anything is trained."""

import json
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from unmask.errors import UnmaskError
from unmask.text.files import read_text

MAX_FILE_BYTES = 256 << 20
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_ROLES = ("system", "user", "assistant")
_MAX_MESSAGES = 15  # before an answer. The count is odd, so that they start with the user's
_MAX_CHARACTERS = 8192  # of a message: more than training reads


class Turn(NamedTuple):
    place: str  # its file and line
    context: list[dict[str, str]]
    answer: str


def read_prompts(path: Path) -> list[str]:
    """Reads JSON Lines with a `prompt` field, or text with one prompt a line, and shuffles them.

    If lines name a `source`, a large source is drawn on more than a small one, but only by the square root.
    """
    lines = _read_lines(path, "prompts")
    if path.suffix.lower() in _JSON_SUFFIXES or lines[0][0].startswith('{"'):
        source_of = dict(_prompt(line, place) for line, place in lines)
    else:
        source_of = {line: "" for line, _ in lines}
    if len(source_of) < 2:
        raise UnmaskError(f"{path} holds only one prompt, which would be held out; add more.")
    sizes = Counter(source_of.values())
    shuffle = random.Random(0)
    return sorted(source_of, key=lambda prompt: shuffle.random() * sizes[source_of[prompt]] ** 0.5)


def read_conversations(path: Path) -> list[Turn]:
    """Reads JSON Lines with a `messages` field, shuffles them, and gives each assistant's turn with its context."""
    conversations = [_turns(line, place) for line, place in _read_lines(path, "conversations")]
    random.Random(0).shuffle(conversations)
    turns = [turn for conversation in conversations for turn in conversation]
    if len(turns) < 2:
        raise UnmaskError(f"{path} holds only one answer, which would be held out; add more.")
    return turns


def _read_lines(path: Path, kind: str) -> list[tuple[str, str]]:
    """Each line that is not blank, with the words that name it."""
    numbered = enumerate(_read_text(path, kind).split("\n"), 1)
    lines = [(line.strip(), f"Line {number} of {path}") for number, line in numbered if line.strip()]
    if not lines:
        raise UnmaskError(f"{path} holds no {kind}; write one on each line.")
    return lines


def _read_text(path: Path, kind: str) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, path, MAX_FILE_BYTES)
    except OSError as error:
        raise UnmaskError(f"Cannot read {path} ({error.strerror}); check the path given to --{kind}.") from error


def _prompt(line: str, place: str) -> tuple[str, str]:
    remedy = 'write one object a line, like {"prompt": "..."}'
    record = _parse(line, place, remedy)
    prompt = _fields(record).get("prompt", record)
    if not isinstance(prompt, str) or not prompt.strip():
        raise UnmaskError(f"{place} has no prompt; {remedy}.")
    return _encodable(prompt), str(_fields(record).get("source", ""))


def _turns(line: str, place: str) -> list[Turn]:
    remedy = 'write one object a line, like {"messages": [{"role": "user", "content": "..."}, ...]}'
    record = _parse(line, place, remedy)
    listed = _fields(record).get("messages", record)
    if not isinstance(listed, list):
        raise UnmaskError(f"{place} has no list of messages; {remedy}.")
    messages = []
    for number, fields in enumerate(map(_fields, listed), 1):
        role = str(fields.get("role")).strip().lower()
        content = fields.get("content")
        if role not in _ROLES or not isinstance(content, str):
            problem = f"message {number} lacks a text as its content, or a role that is {', '.join(_ROLES)}"
            raise UnmaskError(f"{place} is malformed: {problem}.")
        messages.append({"role": role, "content": _encodable(content[:_MAX_CHARACTERS])})
    turns = [
        Turn(place, messages[max(0, index - _MAX_MESSAGES) : index], message["content"])
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant" and message["content"].strip()
    ]
    if not turns:
        raise UnmaskError(f"{place} has no answer to learn from; add an assistant's message after the user's.")
    return turns


def _parse(line: str, place: str, remedy: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UnmaskError(f"{place} is not valid JSON; {remedy}.") from error


def _fields(record: object) -> dict[str, object]:
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
