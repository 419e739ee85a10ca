"""How a model writes tool calls, and the grammar that holds it to the declared ones."""

import re

from unmask.errors import RequestError
from unmask.request import Function, NamedTool, Settings
from unmask.steering.formats import Format, json_rule, literal
from unmask.steering.grammar import Grammar, Vocabulary
from unmask.steering.schemas import enforceable
from unmask.text.calls import CallFormat
from unmask.text.tokenizer import Tokenizer

_MOST_CALLS = 32  # in one answer
_FIRST_MARK = 0xD800


def own_format(tokenizer: Tokenizer) -> CallFormat | None:
    """Learns the model's format by having its template write calls. None if it writes none with JSON arguments."""
    names, arguments = ("first_probe", "second_probe"), {"key": "value"}
    question = [{"role": "user", "content": "?"}]
    tools = [{"type": "function", "function": Function(name=name, description="?").model_dump()} for name in names]

    def written(count: int) -> re.Match[str] | None:
        calls = [
            {"id": "123456789", "type": "function", "function": {"name": n, "arguments": arguments}} for n in names
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": calls[:count]}
        try:
            asked = tokenizer.template.render(question, tools=tools)
            answered = tokenizer.template.render([*question, turn], tools=tools, add_generation_prompt=False)
        except RequestError:
            return None
        shared = next((at for at, (a, b) in enumerate(zip(asked, answered, strict=False)) if a != b), len(asked))
        text = answered[shared:].rpartition("</think>")[2].lstrip()
        ends = (tokenizer.decode([token], controls=True) for token in tokenizer.end_tokens)
        text = re.split("|".join(map(re.escape, ends)) or "(?!)", text)[0]
        return re.fullmatch(
            "(.*?)" + "".join(f'{name}(.*?){{"key": "value"}}(.*?)' for name in names[:count]), text, re.S
        )

    if not (one := written(1)) or not one[1]:
        return None
    opening, between, closing = one.groups()
    separator, most = (two[3], _MOST_CALLS) if (two := written(2)) else ("", 1)
    trigger = tag[0] if (tag := re.match(r"<[^<>]+>|\[[A-Z_]+\]", opening)) else opening
    return CallFormat(trigger, opening, between, separator, closing.rstrip(), most)


def with_marks(form: CallFormat, vocabulary: Vocabulary) -> CallFormat:
    """The same format with its control tokens as marks, so that text which only spells one is not taken for it."""
    parts = [form.trigger, form.opening, form.between, form.separator, form.closing]
    marks: dict[int, str] = {}
    for spelling, token in vocabulary.tokenizer.added.items():
        if any(spelling in part for part in parts) and vocabulary.trie.is_special_token(token):
            marks[token] = mark = chr(_FIRST_MARK + len(marks))
            parts = [part.replace(spelling, mark) for part in parts]
    trigger, opening, between, separator, closing = parts
    return CallFormat(trigger, opening, between, separator, closing, form.most, marks)


def offered(settings: Settings) -> list[Function]:
    """The functions that may be called."""
    functions = [tool.function for tool in settings.tools]
    if len({function.name for function in functions}) < len(functions):
        raise RequestError("Two tools have the same name; rename one.", "tools")
    if isinstance(choice := settings.tool_choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise RequestError("tool_choice asks for a tool that is not among the tools; declare it.", "tool_choice")
    return [] if choice == "none" else functions


def calling_grammar(
    vocabulary: Vocabulary, form: CallFormat, settings: Settings, otherwise: Format | None
) -> tuple[Grammar, list[str]]:
    """Calls, or under `auto` also an answer: prose that may turn into calls, or one in the format `otherwise`."""
    tokens = {mark: f"<[{token}]>" for token, mark in form.marks.items()}

    def spelt(text: str) -> str:
        return " ".join(tokens.get(part) or literal(part) for part in re.split("([\ud800-\udfff])", text) if part)

    alternatives, rules, warnings = [], [], []
    for index, function in enumerate(offered(settings)):
        schema, warning = enforceable(function.parameters | {"type": "object"}, "tools")
        warnings += [f"{function.name}: {warning}"] if warning else []
        alternatives.append(f"{spelt(function.name + form.between)} arguments{index}")
        rules.append(f"arguments{index}: {json_rule(schema)}")
    several = form.most > 1 and settings.parallel_tool_calls and isinstance(settings.tool_choice, str)
    more = f"({spelt(form.separator)} call){{0,{form.most - 1}}}" if several else ""
    rules += [
        f"call: {' | '.join(alternatives)}",
        f"calls: {spelt(form.opening.removeprefix(form.trigger))} call {more} {spelt(form.closing)}",
    ]

    trigger = spelt(form.trigger)
    if settings.tool_choice != "auto":
        start = f"{trigger} calls"
    elif otherwise:
        if not otherwise.is_json:
            raise RequestError("Only a JSON format can go with tools; leave one of them out.", otherwise.param)
        start = f"{trigger} calls | answer\nanswer: {otherwise.lark.removeprefix('start: ')}"
    elif form.trigger in tokens:
        start = f"TEXT? ({trigger} calls)?\nTEXT: /(?s:.+)/"
    else:
        start = f"TEXT? | prose calls\nprose[lazy]: /(?s:.*)/ {trigger}\nTEXT: /(?s:.+)/"
    json_after = "" if otherwise or settings.tool_choice != "auto" else '{"'
    return Grammar(vocabulary, "\n".join([f"start: {start}", *rules]), "tools", json_after), warnings
