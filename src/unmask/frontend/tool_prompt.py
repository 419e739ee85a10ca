"""Shows a model its tools and its earlier calls: by its chat template as far as that goes, and as text beyond."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from unmask.constraints import call_formats
from unmask.constraints.tools import Tools
from unmask.frontend.habits import suited
from unmask.frontend.turns import join_neighbours, with_system_text
from unmask.loading.tokenizer import Tokenizer, as_markup
from unmask.request import Json
from unmask.text.tool_calls import ID_MARK, CallFormat


@dataclass(frozen=True)
class ToolPrompt:
    turns: list[Json]
    listed: list[Json]  # the template's `tools`
    calls: CallFormat | None  # how the model is to write a call, if it may make one


def tool_prompt(tokenizer: Tokenizer, turns: list[Json], tools: Tools) -> ToolPrompt:
    shown = _tool_prompt(tokenizer, turns, tools)
    return replace(shown, turns=suited(shown.turns, tokenizer.template))


def _tool_prompt(tokenizer: Tokenizer, turns: list[Json], tools: Tools) -> ToolPrompt:
    if not tools.functions:
        has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        return ToolPrompt(_as_prose(turns) if has_calls else turns, [], None)

    listed = [{"type": "function", "function": function.model_dump()} for function in tools.functions]
    own = call_formats.own_format(tokenizer)
    listing = call_formats.listing(tokenizer)
    if own and tools.fit(own):
        turns = turns if own.most > 1 else _one_call_a_turn(turns)
        if listing:
            return ToolPrompt(turns, listed, own)
        example = f"\nA call looks like this:\n{_written(own, [_EXAMPLE_CALL])}" if own.arguments == "json" else ""
        return ToolPrompt(with_system_text(turns, _description(tools) + example), [], own)

    if own is None and call_formats.HERMES.trigger in listing:
        result = as_markup("<tool_response>\n") + "{}" + as_markup("\n</tool_response>")
        return ToolPrompt(_as_text(turns, call_formats.HERMES, result), listed, call_formats.HERMES)

    system, *rest = with_system_text(turns, _description(tools))
    taught = [system, *_examples(tools.required), *rest]
    return ToolPrompt(_as_text(taught, call_formats.TAUGHT, "The function returned: {}"), [], call_formats.TAUGHT)


_EXAMPLE_CALL = {"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}


def _description(tools: Tools) -> str:
    listed = "\n".join(json.dumps(function.model_dump(), ensure_ascii=False) for function in tools.functions)
    when = "Answer by calling a function." if tools.required else "If none of them is needed, just answer."
    return f"You can call these functions:\n{listed}\n\n{when}"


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


def _written(form: CallFormat, calls: Sequence[Json]) -> str:
    each = (
        form.spelt(call["name"]) + as_markup(form.between) + json.dumps(call["arguments"], ensure_ascii=False)
        for call in calls
    )
    written = as_markup(form.opening) + as_markup(form.separator).join(each) + as_markup(form.closing)
    return written.replace(ID_MARK, "")


def _as_text(turns: Sequence[Json], form: CallFormat, result: str) -> list[Json]:
    """For a template that knows only system, user and assistant. A result takes the place of `{}` in `result`."""
    plain: list[tuple[str, list[str]]] = []
    for turn in turns:
        lines = [result.format(turn["content"]) if turn["role"] == "tool" else turn["content"]]
        if calls := [call["function"] for call in turn.get("tool_calls", ())]:
            lines = [*filter(None, lines), _written(form, calls)]
        if turn["role"] != "tool" or not plain or plain[-1][0] != "tool":
            plain.append((turn["role"], []))
        plain[-1][1].extend(lines)
    return [{"role": "user" if role == "tool" else role, "content": "\n".join(lines)} for role, lines in plain]


def _as_prose(turns: Sequence[Json]) -> list[Json]:
    """A model that sees itself make a call makes another. So where it may not, it is only told what came of them."""
    prose = []
    for turn, call in _with_calls(turns):
        if turn["role"] == "tool":
            function = call["function"] if call else {"name": turn.get("name", "A function"), "arguments": {}}
            given = f" with {json.dumps(function['arguments'], ensure_ascii=False)}" if function["arguments"] else ""
            prose.append({"role": "user", "content": f"{function['name']} was run{given}, and gave: {turn['content']}"})
        elif turn["content"] or "tool_calls" not in turn:
            prose.append({"role": turn["role"], "content": turn["content"]})
    return join_neighbours(prose)


def _one_call_a_turn(turns: Sequence[Json]) -> list[Json]:
    """For a template that refuses several: each call after a turn's first is moved to just before its result."""
    single = []
    for turn, call in _with_calls(turns):
        if "tool_calls" in turn:
            single.append(turn | {"tool_calls": turn["tool_calls"][:1]})
            continue
        if call and single[-1].get("tool_calls") != [call]:
            if "tool_calls" in single[-1]:  # the results come in another order than the calls
                single.pop()
            single.append({"role": "assistant", "content": "", "tool_calls": [call]})
        single.append(turn)
    return single


def _with_calls(turns: Sequence[Json]) -> Iterator[tuple[Json, Json | None]]:
    """Each turn and, if it is a result, the call that it answers: by its id, or else in order."""
    unanswered: list[Json] = []
    for turn in turns:
        unanswered = list(turn.get("tool_calls", unanswered))
        if turn["role"] == "tool" and unanswered:
            at = next((at for at, call in enumerate(unanswered) if call["id"] == turn.get("tool_call_id")), 0)
            yield turn, unanswered.pop(at)
        else:
            yield turn, None
