"""Anthropic's Messages API, through Anthropic's own client."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest

from unmask.server.protocols.messages.body import MessagesBody
from unmask.server.protocols.responses.body import ResponsesBody

HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": "claude-sonnet-4-6", "max_tokens": 300, "messages": HELLO, "extra_body": {"temperature": 0}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
CALLED = [{"name": "weather", "arguments": {"city": city}} for city in ("Lima", "Oslo")]
CALLS = f"<tool_call>{json.dumps(CALLED)}</tool_call>"


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]


@pytest.fixture
def client(scripted):
    with anthropic.Anthropic(base_url=scripted.url, api_key="one", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(**fields):
        if request.param == "whole":
            return client.messages.create(**ASK | fields)
        with client.messages.stream(**ASK | fields) as stream:
            return stream.get_final_message()

    return ask


def test_text_and_its_endings(ask):
    message = ask()
    anthropic.types.Message.model_validate(message.to_dict())
    assert ([block.text for block in message.content], message.stop_reason) == (["Hi there, 🌍!"], "end_turn")
    assert (message.usage.input_tokens + message.usage.cache_read_input_tokens, message.usage.output_tokens) == (24, 16)

    stopped = ask(stop_sequences=["the"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Hi ", "stop_sequence", "the")
    assert (ask(max_tokens=2).stop_reason, ask(stop_sequences=["H"]).content[0].text) == ("max_tokens", "")


def test_a_forced_tool_and_its_round_trip(ask, scripted):
    scripted.say(CALLS)
    first = ask(tools=TOOLS, tool_choice={"type": "any"})
    assert [(call.name, call.input) for call in first.content] == [("weather", {"city": c}) for c in ("Lima", "Oslo")]
    assert first.stop_reason == "tool_use"
    assert len(ask(tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}).content) == 1

    scripted.say("Sunny.")
    lima, oslo = ({"type": "tool_result", "tool_use_id": call.id} for call in first.content)
    results = [lima | {"content": [{"type": "text", "text": "Sun"}]}, oslo | {"content": "No data", "is_error": True}]
    turns = [first.to_param(), {"role": "user", "content": [*results, {"type": "text", "text": "And?"}]}]
    second = ask(tools=TOOLS, messages=[*HELLO, *turns])
    assert (second.content[0].text, second.stop_reason) == ("Sunny.", "end_turn")
    assert all(text in scripted.prompt for text in (CALLS, "returned: Sun", "returned: Error:\nNo data", "And?"))


def test_half_a_call_is_not_delivered(client, scripted):
    scripted.say(CALLS)
    message = client.messages.create(**ASK | {"max_tokens": 110}, tools=TOOLS)
    assert ([call.input for call in message.content], message.stop_reason) == ([{"city": "Lima"}], "max_tokens")


def test_structured_output(client):
    assert isinstance(client.messages.parse(**ASK, output_format=Verdict).parsed_output, Verdict)
    with client.messages.stream(**ASK, output_format=Verdict) as stream:
        assert isinstance(stream.get_final_message().parsed_output, Verdict)


def test_thinking(ask, scripted):
    scripted.say("Hm.</think>\n\nYes.")
    message = ask(thinking={"type": "enabled", "budget_tokens": 100})
    thought, answer = message.content
    assert (thought.thinking, bool(thought.signature), answer.text) == ("Hm.", True, "Yes.")
    assert ask(thinking={"type": "adaptive"}, messages=[*HELLO, message.to_param(), *HELLO]).content[1].text == "Yes."


def test_a_prefill_is_continued(ask, scripted):
    scripted.say("three")
    assert ask(messages=[*HELLO, {"role": "assistant", "content": "One, t"}]).content[0].text == "hree"


def test_an_agents_opening_prompt_is_read_once(client):
    def opened(checksum, question):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={checksum};"}
        system = [billing, {"type": "text", "text": "Be good. " * 200, "cache_control": {"type": "ephemeral"}}]
        asked = ASK | {"system": system, "messages": [{"role": "user", "content": question}]}
        return client.beta.messages.create(**asked, betas=["interleaved-thinking-2025-05-14"]).usage

    assert (opened("aaaaa", "One?").cache_read_input_tokens, opened("bbbbb", "Two?").input_tokens < 64) == (0, True)


def test_tokens_are_counted_even_past_the_context(client):
    asked = {"model": ASK["model"], "system": "Be brief.", "tools": TOOLS}
    usage = client.messages.create(**ASK | asked).usage
    count = client.messages.count_tokens(**asked, messages=HELLO).input_tokens
    assert count == usage.input_tokens + usage.cache_read_input_tokens
    long = [{"role": "user", "content": "Hello" + "a" * 100_000}]
    assert client.messages.count_tokens(**asked, messages=long).input_tokens == count + 100_000


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"max_tokens": 0}, "max_tokens is invalid"),
        ({"messages": [{"role": "user", "content": "a" * 5000}]}, "prompt is too long: 5019 tokens > 4095 maximum"),
        ({"messages": [*HELLO, {"role": "user", "content": [{"type": "video"}]}], "system": "?"}, "messages.1 is"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not available"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice asks for"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "output_config.format"),
        ({"extra_body": {"mcp_servers": [{"type": "url"}]}}, "mcp_servers is not supported"),
        ({"extra_body": {"n": 2}}, "n has no place"),
    ],
)
def test_a_bad_request_is_refused_in_anthropics_shape(fields, said, ask):
    with pytest.raises(anthropic.BadRequestError) as raised:
        ask(**fields)
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert said in body["error"]["message"]


def test_keys_origins_and_names_are_checked(client):
    for asker, fields, kind in [
        (client.with_options(api_key="wrong"), {}, "authentication_error"),
        (client, {"extra_headers": {"origin": "https://elsewhere.example"}}, "permission_error"),
        (client, {"model": "someone/else"}, "not_found_error"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as raised:
            asker.messages.create(**ASK | fields)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)
    assert [model.display_name for model in client.models.list()] == [client.models.retrieve("default").id]


def test_a_failure_in_the_middle_of_a_stream_is_raised(ask, scripted):
    scripted.say('"a"')
    form = {"type": "json_schema", "schema": {"type": "string", "pattern": "^(?!a)"}}
    with pytest.raises(anthropic.APIStatusError, match="The answer breaks pattern"):
        ask(output_config={"format": form})


def test_an_image_keeps_its_place_in_both_protocols():
    url = "data:image/png;base64,AAAA"
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    turn = {"role": "user", "content": [{"type": "text", "text": "See"}, block]}
    item = {
        "role": "user",
        "content": [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": url}],
    }
    for request in (MessagesBody(messages=[turn]).chat(), ResponsesBody(input=[item]).chat([item])):
        assert [(message.content, message.images) for message in request.messages] == [("See", [(3, url)])]
