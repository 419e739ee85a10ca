"""Learns how a model writes tool calls, by having its chat template write some."""

import dataclasses
import re

from unmask.constraints.grammar import Vocabulary
from unmask.errors import RequestError
from unmask.loading.tokenizer import Tokenizer
from unmask.text.tool_calls import CallFormat, Keyed

_MAX_CALLS = 32  # in one answer
_FIRST_MARK = 0xD800
_NAMES = ("first_probe", "second_probe")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
_DIALECTS = (
    None,  # JSON
    Keyed("<parameter=", ">\n", quote="", after_value="\n</parameter>\n", joiner="", end="</function>"),  # Nemotron
    Keyed("", ":", quote='<|"|>', after_value="", joiner=",", end="}"),  # Gemma
)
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
    probes = [(names, _written(tokenizer, names)) for names in (_NAMES[:1], _NAMES)]
    for keyed in _DIALECTS:
        arguments = re.escape("{0}key{1}{2}value{2}{3}{5}".format(*keyed) if keyed else '{"key": "value"}')
        one, two = (
            re.fullmatch("(.+?)" + "".join(f"{name}(.*?){arguments}(.*?)" for name in names), written, re.S)
            for names, written in probes
        )
        if one:
            opening, between, closing = one.groups()
            trigger = tag[0] if (tag := re.match(r"<[^<>]+>|\[[A-Z_]+\]", opening)) else opening
            separator, most = (two[3], _MAX_CALLS) if two else ("", 1)
            return CallFormat(trigger, opening, between, separator, closing.rstrip(), most, keyed)
    return None


def with_marks(form: CallFormat, vocabulary: Vocabulary) -> CallFormat:
    """The same format with its control tokens as marks, so that text which only spells one is not taken for it."""
    parts = [form.trigger, form.opening, form.between, form.separator, form.closing, *(form.keyed or ())]
    marks: dict[int, str] = {}
    for spelling, token in vocabulary.tokenizer.added.items():
        if any(spelling in part for part in parts) and vocabulary.trie.is_special_token(token):
            marks[token] = mark = chr(_FIRST_MARK + len(marks))
            parts = [part.replace(spelling, mark) for part in parts]
    trigger, opening, between, separator, closing, *keyed = parts
    marked = CallFormat(trigger, opening, between, separator, closing, form.most, marks=marks)
    return dataclasses.replace(marked, keyed=Keyed(*keyed)) if keyed else marked


def _written(tokenizer: Tokenizer, names: tuple[str, ...]) -> str:
    """What the template adds for a turn that calls these functions, up to its end token."""
    calls = [
        {"id": "123456789", "type": "function", "function": {"name": n, "arguments": {"key": "value"}}} for n in names
    ]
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
    text = answered[shared:].rpartition("</think>")[2].lstrip()
    return re.split("|".join(map(re.escape, [*filter(None, ends), "<|tool_response>"])), text)[0]
