"""OpenAI's Responses API, through OpenAI's own client."""

import itertools
import json
import random

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.server.test_messages import CALLS, CITY, Verdict
from unmask.server.protocols.responses import store

ASK = {"model": "gpt-5", "input": "Hello", "temperature": 0}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def client(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="one", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(**fields):
        if request.param == "whole":
            return client.responses.create(**ASK | fields)
        events = list(client.responses.create(**ASK | fields, stream=True))
        for number, event in enumerate(events):
            assert EVENT.validate_python(event.to_dict()).sequence_number == number
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output
        return events[-1].response

    return ask


def test_text_and_its_endings(ask):
    response = ask(instructions="Be brief.", top_logprobs=2)
    assert (response.output_text, response.status, response.usage.output_tokens) == ("Hi there, 🌍!", "completed", 16)
    entries = response.output[0].content[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == response.output_text
    cut = ask(max_output_tokens=2)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("Hi", "incomplete", "max_output_tokens")


def test_the_whole_sequence_of_events(client, scripted):
    scripted.say(f"Hm.</think>\n\nWait.{CALLS}")
    with client.responses.stream(**ASK, tools=[WEATHER], reasoning={"effort": "low"}) as stream:
        events = list(stream)
        final = stream.get_final_response()

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    def part(stem):
        return item("content_part.added", f"{stem}.delta", f"{stem}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    names = [name.removeprefix("response.") for name, _ in itertools.groupby(event.type for event in events)]
    assert names == ["created", "in_progress", *part("reasoning_text"), *part("output_text"), *call, *call, "completed"]
    said = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert (said, final.output_text) == ('Hm.Wait.{"city": "Lima"}{"city": "Oslo"}', "Wait.")


@pytest.mark.parametrize("way", ["items", "previous_response_id", "references"])
def test_a_forced_tool_and_its_round_trip(way, ask, scripted):
    scripted.say(CALLS)
    first = ask(tools=[WEATHER], tool_choice="required", instructions="Be brief.")
    assert [json.loads(call.arguments)["city"] for call in first.output] == ["Lima", "Oslo"]

    scripted.say("Sunny.")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in first.output]
    if way == "previous_response_id":
        second = ask(tools=[WEATHER], input=results, previous_response_id=first.id)
    else:
        calls = first.output if way == "items" else [{"type": "item_reference", "id": c.id} for c in first.output]
        second = ask(tools=[WEATHER], input=[{"role": "user", "content": "Hello"}, *calls, *results])
    assert (second.output_text, "Be brief." in scripted.prompt) == ("Sunny.", False)
    assert f"Hello<|im_end|>\n<|im_start|>assistant\n{CALLS}<|im_end|>" in scripted.prompt


def test_a_custom_tool_in_a_namespace(ask, scripted):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
    tools = [WEATHER, {"type": "namespace", "name": "files", "description": "?", "tools": [patch]}]
    written = '<tool_call>[{"name": "files.patch", "arguments": {"input": "aa"}}]</tool_call>'
    scripted.say(written)
    first = ask(tools=tools)
    [call] = first.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "aa")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    ask(tools=tools, input=[result], previous_response_id=first.id)
    assert written in scripted.prompt


def test_a_tool_can_be_chosen_by_name(ask, scripted):
    tools = [WEATHER, {"type": "function", "name": "ping", "parameters": {}, "strict": False}]
    scripted.say(CALLS)
    named = {"type": "function", "name": "ping"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert {call.name for call in ask(tools=tools, tool_choice=choice).output} == {"ping"}


def test_structured_output(client):
    assert isinstance(client.responses.parse(**ASK, text_format=Verdict).output_parsed, Verdict)
    with client.responses.stream(**ASK, text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


def test_reasoning(ask, scripted):
    scripted.say("Hm.</think>\n\nYes.")
    first = ask(reasoning={"effort": "low"}, include=["reasoning.encrypted_content"])
    assert (first.output[0].content[0].text, first.output_text) == ("Hm.", "Yes.")
    second = ask(reasoning={"effort": "low", "summary": "auto"}, previous_response_id=first.id)
    assert (second.output[0].summary[0].text, scripted.prompt.count("assistant\n")) == ("Hm.", 2)


def test_a_stored_response_belongs_to_its_key_until_it_is_deleted(ask, client):
    def is_gone(name, asker=client):
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            asker.responses.create(**ASK, previous_response_id=name)
        for attempt in (asker.responses.retrieve, asker.responses.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(name)
        return True

    kept = ask(metadata={"a": "b"})
    other = client.with_options(api_key="two")
    assert is_gone(kept.id, other)
    with pytest.raises(openai.NotFoundError):
        other.responses.create(**ASK | {"input": [{"type": "item_reference", "id": kept.output[0].id}]})
    assert client.responses.retrieve(kept.id).to_dict() == kept.to_dict()
    client.responses.delete(kept.id)
    assert is_gone(kept.id)
    assert is_gone(ask(store=False).id)


def test_the_store_forgets_the_oldest_and_a_conversation_outlives_its_start(client, scripted, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 4000)
    first = last = client.responses.create(**ASK | {"input": "The first"})
    for _ in range(4):
        last = client.responses.create(**ASK, previous_response_id=last.id)
    assert (scripted.prompt.count("The first"), scripted.prompt.count("Hi there")) == (1, 4)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_tokens_are_counted(client):
    asked = {"model": "gpt-5", "input": "Hello", "tools": [WEATHER]}
    counted = client.responses.input_tokens.count(**asked)
    assert counted.input_tokens == client.responses.create(**asked).usage.input_tokens


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens is invalid"),
        ({"input": "a" * 5000}, "input", "This model's maximum context length is 4096 tokens"),
        ({"input": []}, "input", "input is invalid"),
        ({"input": [{"role": "nobody", "content": "?"}], "instructions": "?"}, "input", "input.0.role is invalid"),
        ({"input": [{"type": "web_search_call"}]}, "input", "'web_search_call', which is not available"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]}, "input", "images"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools", "the hosted tool 'web_search' is not available"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search' is not available"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "text.format", "in text.format"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
    ],
)
def test_a_bad_request_is_refused_by_its_fields_name(fields, param, said, ask):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(**fields)
    assert (raised.value.param, said in raised.value.body["message"]) == (param, True)


def test_a_failure_in_the_middle_of_a_stream_is_raised(ask, scripted):
    scripted.say('"a"')
    form = {"type": "json_schema", "name": "a", "schema": {"type": "string", "pattern": "^(?!a)"}}
    with pytest.raises(openai.APIError, match="The answer breaks pattern"):
        ask(text={"format": form})


@pytest.mark.parametrize("seed", range(6))
def test_a_conversation_gives_the_same_greedy_text_through_every_protocol(seed, client, scripted):
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices("ab é🌍\n", k=draw.randint(1, 20)))

    system = text()
    chat, items, turns = [{"role": "system", "content": system}], [], []
    for number in range(draw.randint(2, 4)):
        question = {"role": "user", "content": text()}
        for history in (chat, items, turns):
            history.append(question)
        name, said, city, result = f"call_{number}", text(), {"city": text()}, text()
        function = {"name": "weather", "arguments": json.dumps(city)}
        chat += [
            {"role": "assistant", "content": said, "tool_calls": [{"id": name, "function": function}]},
            {"role": "tool", "tool_call_id": name, "content": result},
        ]
        items += [
            {"role": "assistant", "content": [{"type": "output_text", "text": said}]},
            {"type": "function_call", "call_id": name, **function},
            {"type": "function_call_output", "call_id": name, "output": result},
        ]
        use = {"type": "tool_use", "id": name, "name": "weather", "input": city}
        turns += [
            {"role": "assistant", "content": [{"type": "text", "text": said}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": result}]},
        ]

    scripted.improvise()
    tools = [WEATHER] * (seed % 2)
    same = {"model": "default", "extra_body": {"temperature": 0, "max_tokens": 40}}
    chatted = client.chat.completions.create(**same, messages=chat, tools=[{"function": own} for own in tools])
    expected = (chatted.choices[0].message.content, scripted.prompt)
    assert expected[0]
    response = client.responses.create(**same, instructions=system, input=items, tools=tools)
    assert (response.output_text, scripted.prompt) == expected
    with anthropic.Anthropic(base_url=scripted.url, api_key="one") as other:
        declared = [{"name": own["name"], "input_schema": own["parameters"]} for own in tools]
        message = other.messages.create(**same, max_tokens=40, system=system, messages=turns, tools=declared)
    assert (message.content[0].text, scripted.prompt) == expected
