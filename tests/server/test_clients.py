"""Programs written for OpenAI or Mercury, run against the server with only their base URL changed."""

import json
from typing import Literal

import httpx
import inceptionai
import openai
import pydantic
import pytest

from tests.support import tiny
from tests.support.operating import in_process
from tests.support.scripted import speak, tool
from unmask.frontend.runtime import Options, Runtime

ASK = {"model": "mercury-2", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
WEATHER = tool("weather", city={"type": "string"})
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Lima", "Oslo")]


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=4096)
    runtime = Runtime(folder, Options(backend="native", threads=1))
    with in_process(runtime) as http:
        yield runtime, str(http.base_url)
    runtime.close()


@pytest.fixture
def say(served):
    speak(served[0], "Hi there, 🌍!")
    return lambda text: speak(served[0], text)


@pytest.fixture
def ours(served, say):
    with openai.OpenAI(base_url=f"{served[1]}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(params=["openai", "inceptionai"])
def client(request, served, ours):
    if request.param == "openai":
        return ours
    return inceptionai.Inception(base_url=served[1], api_key="unused", max_retries=0)


def test_the_streaming_helper(client):
    with client.chat.completions.stream(**ASK, stream_options={"include_usage": True}) as stream:
        message = stream.until_done().get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", "Hi there, 🌍!")


def test_parse(client):
    assert isinstance(client.chat.completions.parse(**ASK, response_format=Verdict).choices[0].message.parsed, Verdict)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_tool_loop(streamed, client, say):
    def turn(messages):
        asked = ASK | {"messages": messages, "tools": [WEATHER]}
        if not streamed:
            return client.chat.completions.create(**asked).choices[0]
        with client.chat.completions.stream(**asked) as stream:
            return stream.until_done().get_final_completion().choices[0]

    say(f"<tool_call>{json.dumps(CALLS)}</tool_call>")
    first = turn(ASK["messages"])
    made = first.message.tool_calls
    assert [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in made] == CALLS
    assert (first.finish_reason, first.message.content, len({call.id for call in made})) == ("tool_calls", None, 2)

    say("Sunny in both.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in made]
    second = turn([*ASK["messages"], first.message.model_dump(exclude_none=True), *results])
    assert (second.message.content, second.finish_reason) == ("Sunny in both.", "stop")


def test_a_diffusing_stream_replaces_the_text_and_never_blanks_it(served, say):
    client, shown, progress = inceptionai.Inception(base_url=served[1], api_key="unused"), None, []
    for chunk in client.chat.completions.create(**ASK, stream=True, diffusing=True, stop=["!"]):
        if chunk.choices[0].delta.content is not None:
            shown = chunk.choices[0].delta.content
            progress.append(chunk.diffusion_meta["diffusion_progress"])
    assert (shown, progress[-1], progress.count(1.0)) == ("Hi there, 🌍", 1.0, 1)
    with pytest.raises(inceptionai.BadRequestError, match="diffusing_not_supported"):
        client.chat.completions.create(**ASK, diffusing=True)


def test_mercurys_reasoning_fields_and_model_lists(served, say):
    client = inceptionai.Inception(base_url=served[1], api_key="unused")
    reply = client.chat.completions.create(**ASK, reasoning_effort="low", reasoning_summary=True, realtime=True)
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    assert (reply.reasoning_summary.status, bool(reply.reasoning_summary.content)) == ("complete", True)
    assert client.chat.completions.create(**ASK, reasoning_summary=True).reasoning_summary.status == "skipped"
    assert "tools" in client.models.list().data[0].supported_features
    for route in ("chat", "fim", "edit"):
        assert httpx.get(f"{served[1]}/v1/{route}/completions/models").json()["data"][0]["context_length"] == 4096


def test_n_and_log_probabilities_whole_and_streamed(ours):
    asked = ASK | {"n": 2, "logprobs": True, "top_logprobs": 3}
    whole = ours.chat.completions.create(**asked)
    with ours.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (24, 32)
    for index, choice in [*enumerate(whole.choices), *enumerate(streamed.choices)]:
        assert (choice.index, choice.message.content) == (index, "Hi there, 🌍!")
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == "Hi there, 🌍!"
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_a_batch_of_prompts_is_scored_as_evaluation_harnesses_ask(ours):
    reply = ours.completions.create(model="default", prompt=["ab", "cdé"], echo=True, logprobs=1, max_tokens=0)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("ab", "length"), ("cdé", "length")]
    scores = reply.choices[1].logprobs
    assert (scores.tokens[:2], scores.text_offset, scores.token_logprobs[0]) == (["c", "d"], [0, 1, 2, 3], None)
    assert scores.top_logprobs[1]["d"] == scores.token_logprobs[1] < 0
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 0)


def test_tokenize_and_detokenize(served):
    tokens = httpx.post(f"{served[1]}/tokenize", json={"prompt": "é<|im_end|>"}).json()
    assert (tokens["count"], tokens["tokens"][-1], tokens["max_model_len"]) == (3, tiny.END, 4096)
    assert httpx.post(f"{served[1]}/detokenize", json=tokens).json() == {"prompt": "é<|im_end|>"}
    assert httpx.post(f"{served[1]}/detokenize", json={"tokens": [10**20]}).json()["error"]["param"] == "tokens"
