"""Tool calls for a model whose template knows only system, user and assistant."""

import json
from collections.abc import Sequence

from unmask.request import Function, Json
from unmask.text.tool_calls import CallFormat

FORMAT = CallFormat(
    trigger="<tool_call>",
    opening='<tool_call>[{"name": "',
    between='", "arguments": ',
    separator='}, {"name": "',
    closing="}]</tool_call>",
    most=8,  # a model that was never taught to call does not know when to stop
)


def as_text(turns: Sequence[Json], functions: Sequence[Function], required: bool) -> list[Json]:
    """The conversation with its calls and results written out, after a description of the functions."""
    if not functions:
        return _plain(turns)
    listed = "\n".join(json.dumps(function.model_dump(), ensure_ascii=False) for function in functions)
    when = "Answer by calling a function." if required else "If none of them is needed, just answer."
    system = [turn["content"] for turn in turns[:1] if turn["role"] == "system"]
    description = "\n\n".join([*system, f"You can call these functions:\n{listed}", when])
    return _plain([{"role": "system", "content": description}, *_examples(required), *turns[len(system) :]])


def _examples(required: bool) -> list[Json]:
    """A small model follows turns that it seems to have taken itself, far better than it follows instructions."""

    def exchange(question: str, answer: str, *calls: tuple[str, Json, str]) -> list[Json]:
        made = [{"function": {"name": name, "arguments": arguments}} for name, arguments, _ in calls]
        return [
            {"role": "user", "content": question},
            *([{"role": "assistant", "content": "", "tool_calls": made}] if calls else []),
            *({"role": "tool", "content": result} for *_, result in calls),
            {"role": "assistant", "content": answer},
        ]

    times = [("get_time", {"city": "Paris"}, "14:05"), ("get_time", {"city": "Cairo"}, "15:05")]
    return [
        *([] if required else exchange("Who painted the Mona Lisa?", "Leonardo da Vinci painted it.")),
        *exchange("What time is it in Paris and in Cairo?", "It is 14:05 in Paris and 15:05 in Cairo.", *times),
        *exchange("Add 17 and 4.", "17 and 4 make 21.", ("add", {"a": 17, "b": 4}, "21")),
    ]


def _plain(turns: Sequence[Json]) -> list[Json]:
    plain: list[tuple[str, list[str]]] = []
    for turn in turns:
        lines = [turn["content"]]
        if calls := [call["function"] for call in turn.get("tool_calls", ())]:
            each = (call["name"] + FORMAT.between + json.dumps(call["arguments"], ensure_ascii=False) for call in calls)
            lines = [*filter(None, lines), FORMAT.opening + FORMAT.separator.join(each) + FORMAT.closing]
        if turn["role"] != "tool" or not plain or plain[-1][0] != "tool":
            plain.append((turn["role"], []))
        plain[-1][1].extend(f"The function returned: {line}" if turn["role"] == "tool" else line for line in lines)
    return [{"role": "user" if role == "tool" else role, "content": "\n".join(lines)} for role, lines in plain]
