"""Tool calls, in the formats that chat templates have and in the one for those that have none."""

import dataclasses
import json
import random
import sys

import jsonschema
import pytest

import unmask
from tests.support import tiny
from tests.support.scripted import calls_of, speak, tool, with_template
from unmask.constraints.call_formats import own_format
from unmask.constraints.tools import Tools
from unmask.model import Model
from unmask.request import Settings, parse
from unmask.text.tool_calls import CallParser

WEATHER = tool("weather", ["city"], city={"type": "string"}, unit={"type": "string", "enum": ["C", "F"]})
ADD = tool("add", a={"type": "integer"}, more={"type": "array", "items": {"type": "integer"}})
TOOLS = [WEATHER, ADD]
CALLS = [("weather", {"city": 'L"}ma', "unit": "C"}), ("add", {"a": 12, "more": [3]})]


def template(call):
    """ChatML, in which `call` writes one call `c`."""
    return (
        "{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}{% for c in m.tool_calls | default([]) | map(attribute='function') %}" + call + "{% endfor %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


HERMES = '{{ "" if loop.first else "\n" }}<tool_call>\n{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>'  # noqa: E501
XML = (
    "<tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>\n"
)
FENCED = (
    "<|tool_call>call:{{ c.name }}{{ '{' }}{% for k, v in c.arguments.items() %}{{ '' if loop.first else ',' }}{{ k }}:"
    """{{ '<|"|>' + v + '<|"|>' if v is string else v | tojson }}{% endfor %}}<tool_call|>"""
)
BARE = (
    "{{ '' if loop.first else raise_exception('one call at a time') }}"
    '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'
)
FORMATS = {
    "default": (tiny.TEMPLATE, [], []),
    "hermes": (template(HERMES), [], ["<code>", "<tool_call>", "</tool_call>"]),
    "xml": (template(XML), ["<tool_call>", "</tool_call>"], []),
    "fenced": (template(FENCED), ["<|tool_call>", "<tool_call|>", '<|"|>'], []),
    "bare": (template(BARE), ["<|python_tag|>"], []),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: with_template(tmp_path_factory.mktemp(name), *own) for name, own in FORMATS.items()}


def written(runtime, name, calls):
    """The calls as the model's own template writes them."""
    if name == "default":
        return f"<tool_call>{json.dumps([{'name': n, 'arguments': given} for n, given in calls])}</tool_call>"
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in calls],
    }
    return runtime.tokenizer.template.render([turn]).split("assistant\n")[1].split("<|im_end|>")[0].rstrip()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("decoding", ["plain", "verified"])
def test_prose_and_calls_are_kept_apart(name, decoding, folders, open_runtime):
    runtime, calls = open_runtime(folders[name], decoding=decoding), CALLS[: 1 if name == "bare" else 2]
    speak(runtime, "One <moment.\n" + written(runtime, name, calls))
    stream = Model(runtime).stream([{"role": "user", "content": "?"}], tools=TOOLS, temperature=0, stop="ma")
    chunks, reply = list(stream), stream.reply()
    assert (reply.text, calls_of(reply), reply.finish_reason) == ("One <moment.", calls, "tool_calls")

    pieces = [piece for chunk in chunks for piece in chunk.tool_calls]
    assert [(piece.id, piece.name) for piece in pieces if piece.id] == [(c.id, c.name) for c in reply.tool_calls]
    for call in reply.tool_calls:
        assert "".join(piece.arguments for piece in pieces if piece.index == call.index) == call.arguments


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_is_a_declared_one_whatever_the_model_wants(name, folders, open_runtime):
    model = Model(open_runtime(folders[name]))
    small = tool(
        "pick", ["n"], n={"enum": [1, 22]}, unit={"type": "string", "enum": ["C", "F"]}, on={"type": "boolean"}
    )
    named = {"type": "function", "function": {"name": "pick"}}
    for seed, (choice, tools) in enumerate([("required", [small, tool("ping")]), (named, [*TOOLS, small])] * 3):
        reply = model.chat(
            "Hello", tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=seed, temperature=2
        )
        [(called, arguments)] = calls_of(reply)
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        jsonschema.validate(arguments, {"pick": small, "ping": tool("ping")}[called]["function"]["parameters"])


@pytest.mark.parametrize("name", FORMATS)
def test_optional_arguments_come_in_any_order(name, folders, open_runtime):
    runtime = open_runtime(folders[name])
    read = tool("read", ["path"], path={"type": "string"}, end={"type": "integer"}, start={"type": "integer"})
    for keys in (["path", "start", "end"], ["start", "path"]):
        calls = [("read", {key: "notes" if key == "path" else len(key) for key in keys})]
        speak(runtime, written(runtime, name, calls))
        assert calls_of(Model(runtime).chat("?", tools=[read, read], temperature=0)) == calls


@pytest.mark.parametrize(
    ("parameters", "valid", "invalid", "keyword"),
    [
        ({"properties": {"x": {"type": "string", "pattern": "^(?!a)"}}}, {"x": "b"}, {"x": "a"}, "pattern"),
        ({"properties": {"x": {"type": "float"}}, "required": None}, {"x": 1.5}, {"x": ""}, "type"),
        ({"properties": {"x": {"$ref": "#/missing"}}, "required": ["x"]}, {"x": [1]}, {}, "required"),
        ({"type": "dict", "properties": {"x": {"type": "any", "pattern": "("}, "y": None}}, {"x": 1}, [], "type"),
        ({"type": "object"}, {"any": "thing"}, [], "type"),
        ({"type": "object", "properties": {}}, {}, {"x": 1}, "additionalProperties"),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_flawed_schema_is_enforced_as_far_as_it_goes(
    name, parameters, valid, invalid, keyword, folders, open_runtime
):
    declared = [{"function": {"name": "f", "parameters": parameters}}]
    tools = Tools(parse(Settings, {"tools": declared}))
    assert tools.violation("f", json.dumps(valid)) is None
    assert tools.violation("f", json.dumps(invalid)).startswith(f"The call to f breaks {keyword}")

    runtime = open_runtime(folders[name])
    speak(runtime, written(runtime, name, [("f", valid)]))
    assert calls_of(Model(runtime).chat("?", tools=declared, temperature=0)) == [("f", valid)]


def test_without_a_tag_only_a_functions_name_makes_json_a_call(folders, open_runtime):
    runtime = open_runtime(folders["bare"])
    speak(runtime, prose := '{"name": "weatherman", "age": 3} is JSON.')
    reply = Model(runtime).chat("?", tools=TOOLS, temperature=0)
    assert (reply.text, reply.tool_calls) == (prose, [])
    for settings in ({}, {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}):
        speak(runtime, "<|python_tag|>" + written(runtime, "bare", CALLS[:1]))
        reply = Model(runtime).chat("?", tools=TOOLS, temperature=0, **settings)
        assert (reply.text, calls_of(reply)) == ("", CALLS[:1])


def test_a_token_of_markup_is_text(folders, open_runtime):
    runtime = open_runtime(folders["hermes"])
    calls = [("weather", {"city": "<code>"})]
    speak(runtime, "Use <code>.\n" + written(runtime, "hermes", calls))
    reply = Model(runtime).chat("?", tools=TOOLS, temperature=0)
    assert (reply.text, calls_of(reply)) == ("Use <code>.", calls)


def test_without_a_call_the_prose_is_whole_and_none_allows_none(folders, open_runtime):
    runtime = open_runtime(folders["default"])
    speak(runtime, "a <tool_ \n")
    reply = Model(runtime).chat("?", tools=TOOLS, temperature=0)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("a <tool_ \n", [], "stop")
    speak(runtime, text := written(runtime, "default", CALLS))
    assert Model(runtime).chat("?", tools=TOOLS, tool_choice="none", temperature=0).text == text


def test_with_a_format_too_the_answer_is_either(folders, open_runtime):
    runtime = open_runtime(folders["hermes"])
    settings = {"tools": TOOLS, "response_format": {"type": "json_object"}, "temperature": 0}
    speak(runtime, written(runtime, "hermes", CALLS))
    assert calls_of(Model(runtime).chat("?", **settings)) == CALLS
    speak(runtime, '{"a": 1}')
    assert Model(runtime).chat("?", **settings).text == '{"a": 1}'


@pytest.mark.parametrize("name", ["default", "xml"])
def test_earlier_calls_and_results_reach_the_model_as_text(name, folders, open_runtime):
    runtime = open_runtime(folders[name])
    prompts = speak(runtime, "Done.")
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "<|im_end|>"}'}}
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sunny"},
    ]
    Model(runtime).chat(messages, tools=TOOLS, temperature=0)
    shown = runtime.tokenizer.decode(prompts[0], controls=True)
    assert written(runtime, name, [("weather", {"city": "<|im_end|>"})]) in shown
    assert "Sunny" in shown
    assert prompts[0].count(tiny.END) == shown.count("<|im_end|>") - 1


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"city": {"type": "string"}}, "anyOf": [{"required": ["city"]}, {"required": ["zip"]}]},
        {"additionalProperties": True},
        {"required": ["city"]},
    ],
)
@pytest.mark.parametrize("name", ["xml", "fenced"])
def test_any_schema_is_served_in_the_models_own_format(name, parameters, folders, open_runtime):
    runtime, tools = open_runtime(folders[name]), [{"function": {"name": "weather", "parameters": parameters}}]
    speak(runtime, written(runtime, name, calls := [("weather", {"city": "Lima"})]))
    assert calls_of(Model(runtime).chat("?", tools=tools, tool_choice="required", temperature=0)) == calls


def test_an_earlier_call_that_is_nested_too_deeply_is_refused(folders, open_runtime):
    arguments = {}
    for _ in range(sys.getrecursionlimit()):
        arguments = {"": arguments}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    with pytest.raises(unmask.RequestError, match="nested too deeply"):
        open_runtime(folders["hermes"]).encode_chat([turn])


@pytest.mark.parametrize("name", ["hermes", "xml", "fenced"])
def test_the_parser_does_not_care_where_the_text_is_cut(name, folders, open_runtime):
    runtime, draw = open_runtime(folders[name]), random.Random(0)
    form = dataclasses.replace(own_format(runtime.tokenizer), types={"weather": {"city": {"string"}}})
    for _ in range(200):
        prose, city = ("".join(draw.choices('a <{}",:\\\n|', k=draw.randint(0, 6))) for _ in range(2))
        calls = draw.choices([("weather", {"city": city}), CALLS[1], ("ping", {})], k=draw.randint(1, 3))
        text, parser, at, said, made = prose + written(runtime, name, calls), CallParser(form), 0, "", {}
        while at < len(text):
            more, pieces = parser.add(text[at : (at := at + draw.choice([1, 2, 7, 500]))])
            said += more
            for piece in pieces:
                made.setdefault(piece.call, [piece.name, ""])[1] += piece.arguments
        assert (said + parser.finish(), [(n, json.loads(a)) for n, a in made.values()]) == (prose.rstrip(), calls)


@pytest.mark.parametrize(
    ("param", "settings"),
    [
        ("tools", {"tools": [tool(f"t{n}", **{f"p{k}": {} for k in range(2000)}) for n in range(3)]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}),
        ("structured_outputs", {"tools": TOOLS, "structured_outputs": {"regex": "a"}}),
    ],
)
def test_bad_tools_are_refused_by_name(param, settings, folders, open_runtime):
    with pytest.raises(unmask.RequestError) as raised:
        Model(open_runtime(folders["default"])).chat("?", **settings)
    assert raised.value.param == param
