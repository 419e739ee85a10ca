"""A conversation's messages, as the turns that chat templates take."""

import itertools
import json
from collections.abc import Sequence

from unmask.cancellation import check_cancelled
from unmask.loading.template import ChatTemplate, with_image_marks
from unmask.request import Json, Message


def turns_of(messages: Sequence[Message], template: ChatTemplate) -> list[Json]:
    """Many templates drop or refuse any system message but a first one, and agents send several."""
    turns = [_turn(message) for message in messages]
    if template.takes_later_system_turns or all(turn["role"] != "system" for turn in turns[1:]):
        return turns
    opening = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
    later = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns[len(opening) :]]
    return join_neighbours([*opening, *later])


def join_neighbours(turns: Sequence[Json]) -> list[Json]:
    """Some templates demand that the roles alternate."""
    joined = []
    for role, group in itertools.groupby(turns, lambda turn: turn["role"]):
        if role in ("system", "user"):
            joined.append({"role": role, "content": "\n\n".join(turn["content"] for turn in group)})
        else:
            joined += group
    return joined


def with_system_text(turns: Sequence[Json], text: str) -> list[Json]:
    """After the system message, if there is one."""
    own = [turn["content"] for turn in turns[:1] if turn["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join([*own, text])}, *turns[len(own) :]]


def with_instruction(turns: Sequence[Json], text: str) -> list[Json]:
    """After the last thing that the user said."""
    at = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=len(turns) - 1)
    return [*turns[:at], turns[at] | {"content": f"{turns[at]['content']}\n\n{text}"}, *turns[at + 1 :]]


def repeats_a_call(turns: Sequence[Json]) -> bool:
    """Whether the last result is of a call that had been made already, since the user last spoke."""
    latest = itertools.takewhile(lambda turn: turn["role"] != "user", reversed(turns))
    made = [[call["function"] for call in turn["tool_calls"]] for turn in latest if "tool_calls" in turn]
    return turns[-1]["role"] == "tool" and bool(made) and made[0] in made[1:]


def _turn(message: Message) -> Json:
    check_cancelled()
    turn = {
        "role": {"developer": "system", "function": "tool"}.get(message.role, message.role),
        "content": with_image_marks(message.content, (at for at, _ in message.images)),
        **message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_defaults=True),
    }
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": _decoded(call.function.arguments)},
            }
            for call in message.tool_calls
        ]
    return turn


def _decoded(arguments: str | Json) -> Json:
    """Templates that write arguments one by one fail on anything but an object."""
    try:
        decoded = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        json.dumps(decoded, ensure_ascii=False).encode()
    except (ValueError, RecursionError):  # as from a call that was cut short
        return {"arguments": arguments}
    return decoded if isinstance(decoded, dict) else {"arguments": decoded}
