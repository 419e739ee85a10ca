"""What a chat template refuses or drops of what agents send, found by trying it, and the ways round that."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from unmask.errors import RequestError
from unmask.loading.template import ChatTemplate
from unmask.loading.tokenizer import as_markup
from unmask.request import Json

_SHORT_ID = 9
_PROBE = "a_probe"
_FUNCTION = "a_function"


class _Habits(NamedTuple):
    wants_short_ids: bool  # Mistral's, as are the next three
    wants_alternation: bool  # of the user's turns and those of the assistant that make no call
    forgets_system: bool  # unless the last turn is the user's
    thinks_in_content: bool
    speaks_after_results: bool  # Gemma's moves the prose that led to a call there, and ends the model's turn with it


def suited(turns: Sequence[Json], template: ChatTemplate) -> list[Json]:
    habits = _habits_of(template)
    turns = list(turns)
    if habits.wants_short_ids:
        turns = [_with_short_ids(turn) for turn in turns]
    if habits.thinks_in_content:
        turns = [_thinking_in_content(turn) for turn in turns]
    if habits.wants_alternation:
        turns = _alternating(turns)
    asked_at = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    if habits.speaks_after_results:
        turns[asked_at:] = map(_prose_as_thought, turns[asked_at:])
    if habits.forgets_system and turns[0]["role"] == "system" and 0 < asked_at < len(turns) - 1:
        turns[asked_at] = _joined(turns[0], turns[asked_at]) | {"role": "user"}
        del turns[0]
    return turns


@functools.lru_cache(maxsize=16)
def _habits_of(template: ChatTemplate) -> _Habits:
    def shown(*turns: Json) -> str:
        try:
            return template.render(turns)
        except RequestError:
            return ""

    def called(identifier: str, prose: str = "") -> list[Json]:
        call = {"id": identifier, "type": "function", "function": {"name": _FUNCTION, "arguments": {}}}
        result = {"role": "tool", "tool_call_id": identifier, "content": "?"}
        return [asked, {"role": "assistant", "content": prose, "tool_calls": [call]}, result]

    asked = {"role": "user", "content": "?"}
    system = {"role": "system", "content": _PROBE}
    short = "1" * _SHORT_ID
    takes_calls = _FUNCTION in shown(*called(short))
    return _Habits(
        wants_short_ids=takes_calls and not shown(*called(short * 2)),
        wants_alternation=bool(shown(asked)) and not shown(asked, asked),
        forgets_system=takes_calls and _PROBE in shown(system, asked) and _PROBE not in shown(system, *called(short)),
        thinks_in_content=template.mentions("[THINK]") and not template.mentions("reasoning_content"),
        speaks_after_results=template.mentions("reasoning_content")
        and _PROBE in shown(*called(short, _PROBE)).partition(_FUNCTION)[2],
    )


def _with_short_ids(turn: Json) -> Json:
    def short(identifier: str) -> str:
        return hashlib.sha256(identifier.encode()).hexdigest()[:_SHORT_ID]

    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))}
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return turn


def _thinking_in_content(turn: Json) -> Json:
    if not (thought := turn.get("reasoning_content")):
        return turn
    return turn | {"content": as_markup("[THINK]") + thought + as_markup("[/THINK]") + turn["content"]}


def _alternating(turns: Sequence[Json]) -> list[Json]:
    """What the user adds after a tool's result becomes a part of it."""
    joined: list[Json] = []
    for turn in turns:
        before = joined[-1] if joined else {"role": None}
        said_more = turn["role"] == "user" and before["role"] in ("user", "tool")
        answered_twice = turn["role"] == before["role"] == "assistant" and "tool_calls" not in before
        if said_more or answered_twice:
            joined[-1] = _joined(before, turn)
        else:
            joined.append(turn)
    return joined


def _prose_as_thought(turn: Json) -> Json:
    if "tool_calls" not in turn or not turn["content"]:
        return turn
    thought = "\n\n".join(filter(None, [turn.get("reasoning_content"), turn["content"]]))
    return turn | {"content": "", "reasoning_content": thought}


def _joined(first: Json, second: Json) -> Json:
    return second | first | {"content": "\n\n".join(filter(None, [first["content"], second["content"]]))}
