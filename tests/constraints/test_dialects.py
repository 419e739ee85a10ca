"""Gemma's, Qwen's and Mistral's ways to think and to call: read, enforced, and shown to the model again."""

import itertools
import json
import random

import anthropic
import jsonschema
import numpy as np
import openai
import pytest

from tests.support import tiny
from tests.support.operating import in_process
from tests.support.scripted import calls_of, speak, tool, with_template
from tests.support.templates import TEMPLATES
from unmask.backends.interface import LogitsRequest
from unmask.constraints.call_formats import own_format, with_marks
from unmask.constraints.tools import Tools
from unmask.frontend.runtime import Options, Runtime
from unmask.model import Model
from unmask.request import Settings, parse
from unmask.server.http.auth import Auth
from unmask.text.tool_calls import CallParser

TEXT = {"type": "string"}
STOP = {"type": "object", "properties": {"days": {"type": "integer"}, "city": TEXT}, "required": ["days", "city"]}
PLAN = tool("plan", stops={"type": "array", "items": STOP}, cheap={"type": "boolean"})
ARGUMENTS = {"stops": [{"days": 2, "city": 'L"a\nPaz'}], "cheap": True}
GEMMA = (
    "<|channel>thought\nFar.\n<channel|>",
    '<|tool_call>call:plan{cheap:true,stops:[{city:<|"|>L"a\nPaz<|"|>,days:2}]}<tool_call|>',
)
# What each model writes: a thought, and a call.
SAID = {
    "gemma 4": GEMMA,
    "gemma 4 from gguf": GEMMA,
    "qwen3.5": (
        "Far.\n</think>\n\n",
        f"<tool_call>\n<function=plan>\n<parameter=stops>\n{json.dumps(ARGUMENTS['stops'])}\n</parameter>\n"
        "<parameter=cheap>\nTrue\n</parameter>\n</function>\n</tool_call>",
    ),
    "mistral nemo": ("", f"[TOOL_CALLS]{json.dumps([{'name': 'plan', 'arguments': ARGUMENTS}])}"),
    "mistral small": ("", f"[TOOL_CALLS]plan[ARGS]{json.dumps(ARGUMENTS)}"),
    "ministral": ("[THINK]Far.[/THINK]", f"[TOOL_CALLS]plan[ARGS]{json.dumps(ARGUMENTS)}"),
}
THINKERS = [name for name, (thought, _) in SAID.items() if thought]
QUESTION = {"role": "user", "content": "Where to?"}


@pytest.fixture(scope="module")
def runtimes(tmp_path_factory):
    folders = {name: with_template(tmp_path_factory.mktemp("dialect"), *own) for name, own in TEMPLATES.items()}
    opened = {name: Runtime(folder, Options(backend="native", threads=1)) for name, folder in folders.items()}
    yield opened
    for runtime in opened.values():
        runtime.close()


def through_chat(url, effort):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key")
    asked = {"model": "gpt-4o", "tools": [PLAN], "temperature": 0, "reasoning_effort": effort}
    message = client.chat.completions.create(messages=[QUESTION], **asked).choices[0].message
    [call] = message.tool_calls
    yield getattr(message, "reasoning_content", ""), json.loads(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked"}
    client.chat.completions.create(messages=[QUESTION, message.to_dict(), result], max_tokens=1, **asked)


def through_responses(url, effort):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key")
    tools = [{"type": "function", **PLAN["function"]}]
    asked = {"model": "gpt-4o", "tools": tools, "temperature": 0, "reasoning": {"effort": effort}}
    with client.responses.stream(input=[QUESTION], **asked) as stream:
        response = stream.get_final_response()
    *thoughts, call = response.output
    yield "".join(thought.content[0].text for thought in thoughts), json.loads(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Booked"}
    client.responses.create(previous_response_id=response.id, input=[result], max_output_tokens=16, **asked)


def through_messages(url, effort):
    client = anthropic.Anthropic(base_url=url, api_key="key")
    asked = {"model": "claude-sonnet-4-6", "tools": [{"name": "plan", "input_schema": PLAN["function"]["parameters"]}]}
    asked |= {"extra_body": {"temperature": 0}}
    asked |= {"thinking": {"type": "enabled", "budget_tokens": 1024}} if effort else {}
    with client.messages.stream(messages=[QUESTION], max_tokens=2000, **asked) as stream:
        *thoughts, call = stream.get_final_message().content
    yield "".join(thought.thinking for thought in thoughts), call.input
    said = {"role": "assistant", "content": [block.to_dict() for block in (*thoughts, call)]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Booked"}]}
    client.messages.create(messages=[QUESTION, said, result], max_tokens=1, **asked)


@pytest.mark.parametrize("name", SAID)
def test_a_thought_and_a_call_go_round_every_protocol(name, runtimes):
    runtime = runtimes[name]
    thought, call = SAID[name]
    with in_process(runtime, Auth(["key"])) as http:
        for through in (through_chat, through_responses, through_messages):
            prompts = speak(runtime, thought + call)
            assert list(through(str(http.base_url), "low" if thought else None)) == [
                ("Far." * bool(thought), ARGUMENTS)
            ]
            first, second = (runtime.tokenizer.decode(prompt, controls=True) for prompt in prompts)
            assert "Booked" in second
            if thought:  # Mistral's others add an id to the call
                assert second.startswith(first + thought + call)


@pytest.mark.parametrize("name", THINKERS)
def test_a_call_may_end_a_thought_that_was_never_closed(name, runtimes):
    thought, call = SAID[name]
    speak(runtimes[name], thought.partition("Far.")[0] + "Far." + call)
    reply = Model(runtimes[name]).chat([QUESTION], tools=[PLAN], reasoning_effort="low", temperature=0)
    assert (reply.reasoning_content, reply.text, calls_of(reply)) == ("Far.", "", [("plan", ARGUMENTS)])
    assert (reply.reasoning_finish_reason, reply.warning) == ("stop", None)


@pytest.mark.parametrize("between", ["[CALL_ID]a1B2c3D4e", ""])
def test_mistral_may_write_an_id_or_not(between, runtimes):
    speak(runtimes["mistral small"], 2 * SAID["mistral small"][1].replace("[ARGS]", f"{between}[ARGS]"))
    reply = Model(runtimes["mistral small"]).chat([QUESTION], tools=[PLAN], temperature=0)
    assert calls_of(reply) == 2 * [("plan", ARGUMENTS)]


def history(arguments=ARGUMENTS, prose=""):
    call = {"id": "call_of_any_length", "function": {"name": "plan", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be kind."},
        QUESTION,
        {"role": "assistant", "content": prose, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Booked"},
    ]


@pytest.mark.parametrize("name", SAID)
@pytest.mark.parametrize("more", [[], ["Thanks."], ["Thanks.", "And back?"]])
def test_no_part_of_an_agents_history_is_refused_or_lost(name, more, runtimes):
    prompts = speak(runtimes[name], "Done.")
    messages = [*history('{"stops": [{"cut short'), *({"role": "user", "content": text} for text in more)]
    Model(runtimes[name]).chat(messages, tools=[PLAN], max_tokens=1)
    shown = runtimes[name].tokenizer.decode(prompts[0], controls=True)
    places = [shown.index(text) for text in ("Be kind.", "Where to?", "cut short", "Booked", *more)]
    assert places == sorted(places)


def test_gemma_goes_on_after_a_result_and_its_empty_thought_is_no_text(runtimes):
    runtime = runtimes["gemma 4"]
    prompts = speak(runtime, "<|channel>thought\n<channel|>Done.")
    reply = Model(runtime).chat(history(prose="One moment."), tools=[PLAN], reasoning_effort="instant", temperature=0)
    assert (reply.reasoning_content, reply.text, reply.warning) == ("", "Done.", None)
    shown = runtime.tokenizer.decode(prompts[0], controls=True)
    assert shown.index("One moment.") < shown.index("call:plan")
    assert shown.endswith("<tool_response|>")


def held(runtime, parameters):
    """The tools, the grammar's first constraint and the format, for one function `f`."""
    declared = {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}
    tools = Tools(parse(Settings, declared | {"parallel_tool_calls": False}))
    grammar, form = tools.grammar(
        runtime.vocabulary, with_marks(own_format(runtime.tokenizer), runtime.vocabulary), None
    )
    return tools, grammar.constraint({tiny.END}), form


def read_back(runtime, form, tokens):
    runs = itertools.groupby(tokens, form.marks.__contains__)
    text = "".join(
        "".join(map(form.marks.get, run)) if marks else runtime.tokenizer.decode([*run]) for marks, run in runs
    )
    parser = CallParser(form)
    arguments = "".join(piece.arguments for character in text for piece in parser.add(character)[1])
    return json.loads(arguments)


def one(schema):
    return {"properties": {"x": schema}, "required": ["x"]}


NULLABLE = {"anyOf": [TEXT, {"type": "null"}]}
# A schema, values that it allows, and values that its grammar must bar.
SCHEMAS = [
    (one(TEXT), ["", "1", 'a "b" \\ {c}: d,\n', "</parameter>"], []),
    (one(TEXT | {"minLength": 2, "maxLength": 4}), ["ab", 'a"\nb'], ["a", "abcde"]),
    (one(TEXT | {"pattern": r"^\d+$|ab"}), ["12", "cabd"], ["12c"]),
    (one(TEXT | {"format": "date"}), ["2024-02-03"], ["today"]),
    (one({"enum": ["a b", "c"]}), ["a b", "c"], ["a"]),
    (one(NULLABLE), ["a", "true"], []),
    (one({"type": ["boolean", "integer"], "minimum": 0}), [True, False, 3], [-1, "a"]),
    (one({}), ["a", 1.5, [1, "b"], {"c": {"d": False}}], []),
    (one({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}), [[], ["b", "a"]], [["a", "a"]]),
    (one({"type": "object", "additionalProperties": {"type": "integer"}}), [{}, {"a-b": 1, "c": 2}], [{"a": "b"}]),
    (one({"const": {"a": ["b", 1]}}), [{"a": ["b", 1]}], [{"a": []}]),
]


@pytest.mark.parametrize("name", ["gemma 4", "qwen3.5"])
@pytest.mark.parametrize(("parameters", "valid", "invalid"), SCHEMAS)
def test_the_grammar_takes_a_value_as_the_template_writes_it(name, parameters, valid, invalid, runtimes):
    runtime = runtimes[name]
    _, start, form = held(runtime, parameters)
    opening = SAID[name][1].partition("plan")[0]
    for value in (*valid, *invalid):
        turn = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {"x": value}}}],
        }
        shown = runtime.tokenizer.template.render([QUESTION, turn], add_generation_prompt=False)
        text = shown[shown.rindex(opening) :].partition("<|im_end|>")[0].removesuffix("<|tool_response>")
        tokens = runtime.tokenizer.encode(text, add_special_tokens=False)
        constraint = start
        for token in (*tokens, tiny.END):
            constraint = constraint.after(token) if constraint and constraint.allows(token) else None
        assert bool(constraint) == (value in valid), value
        assert not constraint or read_back(runtime, form, tokens) == {"x": value}


def wander(runtime, constraint, draw):
    """Random text under a grammar, led towards its end. Empty if it does not get there."""
    pieces = ["\n</parameter>\n", ">\n", "</function>", '<|"|>', "ab", "null", "é", *'{}[],:"\\ 1']
    tokens = []
    for _ in range(150):
        wanted = runtime.tokenizer.encode(draw.choice(pieces), add_special_tokens=False)
        if not constraint.allows(wanted[0]):
            wanted = [draw.choice(np.flatnonzero(constraint.apply(LogitsRequest(0)).allowed).tolist())]
        for token in itertools.takewhile(lambda token: constraint.allows(token), wanted):
            if (constraint := constraint.after(token)).finished:
                return tokens
            tokens.append(token)
    return []


@pytest.mark.parametrize("name", ["gemma 4", "qwen3.5"])
def test_whatever_the_grammar_allows_is_read_as_json_and_is_valid_where_it_claims_so(name, runtimes):
    runtime, draw = runtimes[name], random.Random(0)
    loose = [{"type": "object"}, {"properties": {"x": TEXT}, "anyOf": [{"required": ["x"]}, {"required": ["y"]}]}]
    for parameters in (*(case[0] for case in SCHEMAS), *loose, PLAN["function"]["parameters"]):
        tools, start, form = held(runtime, parameters)
        calls = [read_back(runtime, form, tokens) for _ in range(8) if (tokens := wander(runtime, start, draw))]
        assert calls, parameters
        for arguments in calls:
            jsonschema.validate(arguments, parameters if tools.exact else {"type": "object"})
