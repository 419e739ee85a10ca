"""Replays the tasks of a user's file, and scores each answer by its row's checks."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import regex

from unmask.measure import validity
from unmask.measure.quality.task import Ask, EvalTask, ItemVerdict, as_number, verdict
from unmask.measure.records import parse_json
from unmask.measure.sample import Sample
from unmask.measure.task_file import ExpectedCall, UserTask, read_tasks
from unmask.measure.timeline import StreamedCall

_REGEX_LIMIT_S = 2
_FENCED = re.compile(r"\s*```[\w-]*\n(.*)```\s*", re.DOTALL)
_WRAPPING = "*`\"'\u201c\u201d\u2018\u2019 "


class TaskFile(EvalTask[Sample]):
    protocol = "your own tasks, each right if it passes all its checks"

    def __init__(self, path: Path) -> None:
        self._tasks = read_tasks(path, scored=True)
        self.name = path.name
        self.size = len(self._tasks)

    async def play(self, item: int, ask: Ask) -> Sample:
        return await ask(**self._tasks[item].request())

    def judge(self, played: Mapping[int, Sample]) -> dict[int, ItemVerdict]:
        return {item: verdict(faults(self._tasks[item], sample)) for item, sample in played.items()}

    def item_id(self, item: int) -> str | None:
        return self._tasks[item].id


def faults(task: UserTask, sample: Sample) -> list[str]:
    invalid = validity.fault(task.request(), sample)
    found = [invalid] if invalid else list(_failed_checks(task, sample))
    return [validity.CUT] if found and sample.cut else found


def _failed_checks(task: UserTask, sample: Sample) -> Iterator[str]:
    text = sample.text
    if task.expected and not _is_expected(text, task.expected):
        yield f"expected {task.expected!r:.200}"
    for part in task.contains:
        if _folded(part) not in _folded(text):
            yield f"it lacks {part!r:.200}"
    if task.pattern:
        try:
            if not regex.search(task.pattern, text.strip(), timeout=_REGEX_LIMIT_S):
                yield f"it does not match {task.pattern:.200}"
        except TimeoutError:
            yield f"the regex found no match within {_REGEX_LIMIT_S} s"
    if task.answer_schema and (found := validity.schema_fault(_unfenced(text), task.answer_schema)):
        yield found
    if task.expected_call is not None and not _are_expected(sample.calls, task.expected_call):
        wanted = ", ".join(f"{call.name}({json.dumps(call.arguments)})" for call in task.expected_call)
        yield f"expected {wanted or 'no call':.300}"
    elif sample.calls and task.expected_call is None and not text:
        yield "it called a tool instead of answering"


def _is_expected(answer: str, expected: str) -> bool:
    """The whole answer, as JSON, as a number, or as words: letter case, quotes and a full stop aside."""
    answer = _unfenced(answer)
    if expected.lstrip().startswith(("{", "[")):
        try:
            return _same(parse_json(answer), parse_json(expected))
        except ValueError:
            pass
    return _bare(answer) == _bare(expected)


def _bare(text: str) -> str | Decimal:
    folded = _folded(text)
    bare = folded.strip(_WRAPPING).removesuffix(".").strip(_WRAPPING) or folded
    number = as_number(bare)
    return bare if number is None else number


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _unfenced(text: str) -> str:
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text


def _same(given: Any, expected: Any) -> bool:
    """JSON's equality, in which true is not 1."""
    if isinstance(given, dict) and isinstance(expected, dict):
        return given.keys() == expected.keys() and all(_same(given[name], expected[name]) for name in given)
    if isinstance(given, list) and isinstance(expected, list):
        return len(given) == len(expected) and all(map(_same, given, expected))
    return given == expected and isinstance(given, bool) == isinstance(expected, bool)


def _are_expected(calls: Sequence[StreamedCall], expected: Sequence[ExpectedCall]) -> bool:
    """One call for each that is expected, in any order: a bipartite matching, by augmenting paths."""
    if len(calls) != len(expected):
        return False
    taken_by: dict[int, ExpectedCall] = {}

    def place(wanted: ExpectedCall, tried: set[int]) -> bool:
        for number, call in enumerate(calls):
            if number not in tried and _fits(call, wanted):
                tried.add(number)
                if number not in taken_by or place(taken_by[number], tried):
                    taken_by[number] = wanted
                    return True
        return False

    return all(place(wanted, set()) for wanted in expected)


def _fits(call: StreamedCall, expected: ExpectedCall) -> bool:
    arguments = parse_json(call.arguments or "{}")
    if call.name != expected.name or not isinstance(arguments, dict):
        return False
    return all(name in arguments and _same(arguments[name], value) for name, value in expected.arguments.items())
