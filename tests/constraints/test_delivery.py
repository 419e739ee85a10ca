"""A schema never changes the data, on any way in or out: what the model writes arrives whole, or not as finished."""

import json

import openai
import pytest

import unmask
from tests.support.operating import in_process
from tests.support.scripted import speak
from unmask.frontend.runtime import Options, Runtime
from unmask.model import Model

TEXT = {"type": "string"}
WHOLE = {"type": "integer"}
MESSAGES = [{"role": "user", "content": "?"}]
REFUSALS = (unmask.RequestError, openai.APIError)


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def over_http(client, streamed, **settings):
    """Yields the answer's JSON in pieces, each with its finish reason."""
    reply = client.chat.completions.create(model="mercury", messages=MESSAGES, stream=streamed, **settings)
    for [choice] in (chunk.choices for chunk in (reply if streamed else [reply]) if chunk.choices):
        message = choice.delta if streamed else choice.message
        arguments = (call.function.arguments or "" for call in message.tool_calls or ())
        yield "".join([message.content or "", *arguments]), choice.finish_reason


def in_python(model, streamed, **settings):
    def json_in(part):
        return "".join([part.text, *(call.arguments for call in part.tool_calls)])

    if streamed:
        stream = model.stream(MESSAGES, **settings)
        yield from ((json_in(chunk), None) for chunk in stream)
        yield "", stream.reply().finish_reason
    else:
        reply = model.chat(MESSAGES, **settings)
        yield json_in(reply), reply.finish_reason


@pytest.fixture(scope="module")
def served(roomy):
    runtime = Runtime(roomy, Options(backend="native", threads=1))
    with in_process(runtime) as http, openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="-", max_retries=0) as sdk:
        yield runtime, {over_http: sdk, in_python: Model(runtime)}
    runtime.close()


@pytest.fixture(params=["response_format", "tools"])
def place(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture(params=[over_http, in_python])
def answer(request, served, place, streamed):
    """Has the model try to write `text` under `schema`."""
    runtime, clients = served

    def pieces(schema, text, **settings):
        if place == "tools":
            speak(runtime, f'<tool_call>[{{"name": "f", "arguments": {text}}}]</tool_call>')
            settings["tools"] = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        else:
            speak(runtime, text)
            settings["response_format"] = {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}}
        return request.param(clients[request.param], streamed, temperature=0, **settings)

    return pieces


ALLOWED = [
    (holding({"type": "array", "items": {"type": "boolean"}}), {"v": [False] * 20 + [True]}),
    (holding(WHOLE), {"v": 10**30}),
    (holding(WHOLE | {"maximum": 2**63 - 1}), {"v": 2**63 - 1}),
    (holding(TEXT | {"format": "uri-reference"}), {"v": "../a"}),
    (holding({"items": TEXT, "uniqueItems": True, "minItems": 2}), {"v": ["a", "b", "c"]}),
    (holding({"items": WHOLE, "contains": {"const": 7}}), {"v": [1, 2, 7]}),
    (holding({"type": "object", "minProperties": 2}), {"v": {"a": 1, "b": 2}}),
    (holding(TEXT) | {"additionalProperties": True}, {"v": "", "more": [1]}),
    ({"type": "object"}, {"any": {"thing": None}}),
    (
        {"type": "object", "properties": {"path": TEXT, "end": WHOLE, "start": WHOLE}, "required": ["path"]},
        {"path": "notes.txt", "start": 10, "end": 20},
    ),
]
BROKEN = {
    "uniqueItems": ({"items": TEXT, "uniqueItems": True}, ["a", "a"]),
    "contains": ({"items": WHOLE, "contains": {"const": 7}}, [1, 2]),
    "maximum": (WHOLE | {"maximum": 2**63 - 1}, 2**63),
    "minProperties": ({"type": "object", "minProperties": 2}, {"a": 1}),
}


def test_a_value_that_the_schema_allows_arrives_as_it_was_written(answer, place):
    for schema, value in ALLOWED:
        texts, reasons = zip(*answer(schema, json.dumps(value)), strict=True)
        assert "".join(texts) == json.dumps(value)
        assert reasons[-1] == ("tool_calls" if place == "tools" else "stop")


def test_an_invalid_value_ends_in_an_error_that_names_the_keyword(answer, place):
    for keyword, (schema, value) in BROKEN.items():
        received = []
        with pytest.raises(REFUSALS, match=f"breaks {keyword} at"):
            received += answer(holding(schema), json.dumps({"v": value}))
        assert not any(reason for _, reason in received)
        if place == "tools":  # a client may act on a call before the stream ends
            assert not any(text for text, _ in received)


@pytest.mark.parametrize("keywords", [{}, {"contains": TEXT}], ids=["exact", "validated"])
def test_a_value_that_never_ends_is_left_open(keywords, answer):
    text = '{"v": [' + '"la", ' * 100
    texts, reasons = zip(*answer(holding({"type": "array", **keywords}), text, max_tokens=120), strict=True)
    assert text.startswith("".join(texts))
    assert reasons[-1] == "length"


def test_an_echoed_prompt_is_no_part_of_the_value(served):
    runtime, clients = served
    speak(runtime, '["a", "b"]')
    reply = clients[in_python].complete("So: ", guided_json={"uniqueItems": True}, echo=True, temperature=0)
    assert (reply.text, reply.finish_reason) == ('So: ["a", "b"]', "stop")
