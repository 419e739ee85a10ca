"""Learns how a model writes tool calls, by having its chat template write some."""

import dataclasses
import re

from unmask.constraints.grammar import Vocabulary
from unmask.errors import RequestError
from unmask.loading.tokenizer import Tokenizer
from unmask.text.arguments import AFTER_KEY, AFTER_TAGS, AFTER_VALUE, BEFORE_KEY, FENCE
from unmask.text.tool_calls import ID_MARK, Arguments, CallFormat

_MAX_CALLS = 32  # in one answer
_FIRST_MARK = 0xD800
_NAMES = ("first_probe", "second_probe")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
_ARGUMENTS: dict[Arguments, str] = {
    "json": '{"key": "value"}',
    "tagged": f"{BEFORE_KEY}key{AFTER_KEY}value{AFTER_VALUE}{AFTER_TAGS}",
    "fenced": f"{{key:{FENCE}value{FENCE}}}",
}
_ID = "123456789"
_AROUND_IDS = (("[CALL_ID]", ""), (', "id": "', '"'))  # Mistral's
_TEXTS = ("trigger", "opening", "between", "separator", "closing", "before_id", "after_id")
_QUESTION = {"role": "user", "content": "?"}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "?", "parameters": _PARAMETERS}} for name in _NAMES
]

# For a template that asks for this, and yet drops calls from the history, as SmolLM3's does.
HERMES = CallFormat(
    trigger="<tool_call>",
    opening='<tool_call>\n{"name": "',
    between='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    most=_MAX_CALLS,
)
# For a model that knows no format, and is shown examples of this one.
TAUGHT = CallFormat(
    trigger="<tool_call>",
    opening='<tool_call>[{"name": "',
    between='", "arguments": ',
    separator='}, {"name": "',
    closing="}]</tool_call>",
    most=8,  # a model that was never taught to call does not know when to stop
)


def listing(tokenizer: Tokenizer) -> str:
    """A prompt in which the template lists some tools. Empty if it does not list them."""
    try:
        asked = tokenizer.template.render([_QUESTION], tools=_TOOLS)
    except RequestError:
        return ""
    return asked if _NAMES[0] in asked else ""


def own_format(tokenizer: Tokenizer) -> CallFormat | None:
    """None if the template writes no calls, or writes them in a way that is not understood."""
    probes = {names: _written(tokenizer, names) for names in (_NAMES[:1], _NAMES)}
    before_id, after_id = next((pair for pair in _AROUND_IDS if _ID.join(pair) in probes[_NAMES[:1]]), ("", ""))
    if before_id:
        probes = {names: written.replace(before_id + _ID + after_id, ID_MARK) for names, written in probes.items()}
    for kind, arguments in _ARGUMENTS.items():
        one, two = (
            re.fullmatch("(.+?)" + "".join(f"{name}(.*?){re.escape(arguments)}(.*?)" for name in names), written, re.S)
            for names, written in probes.items()
        )
        if one:
            opening, between, closing = one.groups()
            trigger = tag[0] if (tag := re.match(r"<[^<>]+>|\[[A-Z_]+\]", opening)) else opening
            separator, most = (two[3], _MAX_CALLS) if two else ("", 1)
            return CallFormat(
                trigger, opening, between, separator, closing.rstrip(), most, kind, FENCE, before_id, after_id
            )
    return None


def with_marks(form: CallFormat, vocabulary: Vocabulary) -> CallFormat:
    """The same format with its control tokens as marks, so that text which only spells one is not taken for it."""
    parts = {name: getattr(form, name) for name in (*_TEXTS, *["fence"] * (form.arguments == "fenced"))}
    marks: dict[int, str] = {}
    for spelling, token in vocabulary.tokenizer.added.items():
        if any(spelling in part for part in parts.values()) and vocabulary.trie.is_special_token(token):
            marks[token] = mark = chr(_FIRST_MARK + len(marks))
            parts = {name: part.replace(spelling, mark) for name, part in parts.items()}
    return dataclasses.replace(form, marks=marks, **parts)


def _written(tokenizer: Tokenizer, names: tuple[str, ...]) -> str:
    """What the template adds for a turn that calls these functions, up to its end token."""
    calls = [{"id": _ID, "type": "function", "function": {"name": n, "arguments": {"key": "value"}}} for n in names]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    try:
        asked = tokenizer.template.render([_QUESTION], tools=_TOOLS)
        answered = tokenizer.template.render([_QUESTION, turn], tools=_TOOLS, add_generation_prompt=False)
    except RequestError:
        return ""
    shared = next((at for at, (a, b) in enumerate(zip(asked, answered, strict=False)) if a != b), len(asked))
    if answered.rfind("<", 0, shared) > answered.rfind(">", 0, shared):  # they part in the middle of a tag
        shared = answered.rfind("<", 0, shared)
    ends = [tokenizer.decode([token], controls=True) for token in tokenizer.end_tokens]
    text = re.split(r"</think>|<channel\|>", answered[shared:])[-1].lstrip()
    return re.split("|".join(map(re.escape, [*filter(None, ends), "<|tool_response>"])), text)[0]
