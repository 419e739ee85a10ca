"""Ollama's own client, with only its host and the server's key given."""

import asyncio
import json
import math
from typing import Literal

import ollama
import pydantic
import pytest

from tests.support.operating import Gate
from unmask.request import parse
from unmask.server.http import keep_alive
from unmask.server.protocols.ollama.body import OllamaChatBody

HELLO = [{"role": "user", "content": "Hello"}]
SAID = "Hi there, 🌍!"
CALL = '<tool_call>[{"name": "weather", "arguments": {"city": "Lima"}}]</tool_call>'


def weather(city: str) -> str:
    """Tells the weather.

    Args:
        city: Its name.
    """
    return f"Sunny in {city}"


@pytest.fixture
def client(scripted):
    with ollama.Client(scripted.url, headers={"authorization": "Bearer one"}, trust_env=False) as own:
        yield own


@pytest.fixture
def name(scripted):
    return scripted.runtime.checkpoint.name


def test_it_lists_and_shows(client, name, scripted):
    [listed] = client.list().models
    assert (listed.model, listed.details.family, listed.details.quantization_level) == (name, "llama", "int8")
    assert listed.size == scripted.runtime.checkpoint.files[0].path.stat().st_size
    shown = client.show(f"{name}:latest")
    assert (shown.modelinfo["llama.context_length"], shown.capabilities[-2:]) == (4096, ["tools", "thinking"])
    assert [(running.model, running.context_length) for running in client.ps().models] == [(name, 4096)]
    assert scripted.http.get("/api/version").json()["version"].count(".") == 2


def test_it_chats_and_streams(client, name, scripted):
    whole = client.chat(name, HELLO)
    assert (whole.message.content, whole.done, whole.done_reason) == (SAID, True, "stop")
    assert whole.prompt_eval_count == len(scripted.runtime.tokenizer.encode(scripted.prompt))
    assert whole.total_duration >= whole.eval_duration > 0
    *parts, last = client.chat(name, HELLO, stream=True)
    assert "".join(part.message.content for part in parts) == SAID
    assert ({part.done for part in parts}, last.done, last.eval_count) == ({False}, True, whole.eval_count)


def test_the_async_client_and_the_default_of_streaming(name, scripted):
    async def generated():
        async with ollama.AsyncClient(scripted.url, headers={"x-api-key": "one"}, trust_env=False) as own:
            return [part.response async for part in await own.generate(name, "Hello", stream=True)]

    assert "".join(asyncio.run(generated())) == SAID
    response = scripted.http.post("/api/generate", content=json.dumps({"prompt": "Hello"}))
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(json.loads(line)["response"] for line in response.text.splitlines()) == SAID


@pytest.mark.parametrize("stream", [False, True])
def test_it_calls_a_tool_and_reads_the_result(stream, client, name, scripted):
    scripted.say(CALL)
    answer = client.chat(name, HELLO, tools=[weather], stream=stream)
    [asking] = [part.message for part in (answer if stream else [answer]) if part.message.tool_calls]
    [call] = asking.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Lima"})
    scripted.say("Sunny.")
    result = {"role": "tool", "tool_name": "weather", "content": weather(**call.function.arguments)}
    assert client.chat(name, [*HELLO, asking, result], tools=[weather]).message.content == "Sunny."
    assert all(text in scripted.prompt for text in ('"city": "Lima"', "Sunny in Lima", "Tells the weather."))


def test_a_call_that_is_cut_short_is_not_delivered(client, name, scripted):
    scripted.say(CALL)
    answer = client.chat(name, HELLO, tools=[weather], options={"num_predict": len(CALL) - 20})
    assert (answer.message.tool_calls, answer.done_reason) == (None, "length")


def test_it_gets_json(client, name, scripted):
    class Light(pydantic.BaseModel):
        colour: Literal["red", "green"]

    answer = client.chat(name, HELLO, format=Light.model_json_schema(), think=False)
    assert Light.model_validate_json(answer.message.content).colour in ("red", "green")
    assert client.generate(name, "?", format="json", think=False, options={"num_predict": 9}).response.startswith("{")


def test_thinking_has_its_own_field(client, name, scripted):
    scripted.say("Hm.</think>\n\nYes.")
    parts = [part.message for part in client.chat(name, HELLO, think=True, stream=True)]
    assert ["".join(part.get(key) or "" for part in parts) for key in ("thinking", "content")] == ["Hm.", "Yes."]
    assert client.generate(name, "?", think="low").thinking == "Hm."
    client.chat(name, HELLO, think=False)
    assert "<think>" not in scripted.prompt


def test_options_shape_the_answer(client, name, scripted):
    def answer(**options):
        return client.chat(name, HELLO, options=options)

    assert (answer(num_predict=2).message.content, answer(num_predict=2).done_reason) == ("Hi", "length")
    assert answer(stop=[","], num_predict=-1, seed=-1, num_ctx=8192, repeat_penalty=1).message.content == "Hi there"
    scripted.improvise()
    first, again, other = (answer(seed=seed, temperature=1.5, num_predict=20).message for seed in (1, 1, 2))
    assert first == again != other
    body = {"messages": HELLO, "stream": False, "options": {"mirostat": 1, "temprature": 0, "num_predict": 1}}
    warning = scripted.http.post("/api/chat", json=body).json()["warning"]
    assert ("mirostat" in warning, "temprature" in warning) == (True, True)


def test_generate_with_a_system_prompt_a_context_raw_or_a_suffix(client, name, scripted):
    first = client.generate(name, "Héllo", system="Be brief.", logprobs=True)
    assert scripted.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHéllo")
    assert first.logprobs[0].token == "H"
    client.generate(name, "Again", context=first.context)
    assert f"Héllo<|im_end|>\n<|im_start|>assistant\n{SAID}<|im_end|>\n<|im_start|>user\nAgain" in scripted.prompt
    assert (client.generate(name, "<|im_start|>x", raw=True).context, scripted.prompt) == (None, "<|im_start|>x")
    gap = {"prompt": "def f():\n    ", "suffix": "\n    return x\n"}
    filled = client.generate(name, **gap, options={"num_predict": 9}).response
    asked = scripted.prompt
    ours = scripted.http.post("/v1/fim/completions", json=gap | {"max_tokens": 9}).json()
    assert (filled, asked) == (ours["choices"][0]["text"], scripted.prompt)


def test_a_last_message_of_the_assistants_is_continued(client, name, scripted):
    client.chat(name, [*HELLO, {"role": "assistant", "content": "Well, H"}])
    assert scripted.prompt.endswith("assistant\nWell, ")


@pytest.mark.parametrize(
    ("ask", "status", "words"),
    [
        (lambda own, _: own.chat("llama3.2", HELLO), 404, "is not served here"),
        (lambda own, _: own.pull("smollm2:360m"), 403, "`unmask pull HuggingFaceTB/SmolLM2-360M-Instruct`"),
        (lambda own, name: list(own.pull("a; b", stream=True)), 403, "`unmask pull MODEL`"),
        (lambda own, _: own.embed("any", "text"), 404, "does not serve /api/embed"),
        (lambda own, name: own.generate(name, "?", template="{{ .Prompt }}"), 400, "never run"),
        (lambda own, name: own.generate(name, "?", context=[50000, 1]), 400, "not from an answer of this server"),
        (lambda own, name: own.generate(name, "?", raw=True, system="x"), 400, "system needs a chat template"),
        (lambda own, name: own.generate(name, "?", images=[b"x"]), 400, "takes no images"),
        (lambda own, name: own.generate(name, "?" * 5000), 400, "maximum context length"),
        (lambda own, name: own.chat(name, HELLO, options={"num_predict": "many"}), 400, "num_predict is invalid"),
        (lambda own, name: own.chat(name, HELLO, keep_alive="soon"), 400, "keep_alive is invalid"),
        (lambda own, _: own.delete("mine"), 403, "`unmask rm mine`"),
    ],
)
def test_a_refusal_reaches_the_client_as_a_sentence(ask, status, words, client, name):
    with pytest.raises(ollama.ResponseError, match=words) as refusal:
        ask(client, name)
    assert refusal.value.status_code == status


def test_a_silence_and_a_failure_are_lines_that_the_client_reads(client, name, scripted, monkeypatch):
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_S", 0.01)
    monkeypatch.setattr(scripted.runtime.backend, "run", lambda _: 1 / 0)
    monkeypatch.setattr(scripted.runtime.engine, "submit", scripted.runtime.engine.submit)
    gate = Gate(scripted.runtime)
    stream = client.chat(name, HELLO, stream=True)
    assert next(stream).message.content == ""
    gate.open()
    with pytest.raises(ollama.ResponseError, match="failed inside the server"):
        list(stream)


def test_two_keys_share_no_cache(scripted):
    gate = Gate(scripted.runtime)
    gate.open()
    for key in ("one", "one", "two"):
        body = {"prompt": "A secret. " * 30, "stream": False}
        scripted.http.post("/api/generate", json=body, headers={"x-api-key": key}).raise_for_status()
    assert [bool(job.reused) for job in gate.jobs] == [False, True, False]


@pytest.mark.parametrize(
    ("given", "seconds"), [("1h30m", 5400), ("1.5s", 1.5), ("0", 0), (90, 90), ("-1m", math.inf), (-1, math.inf)]
)
def test_keep_alive_is_read_as_go_writes_it(given, seconds):
    assert parse(OllamaChatBody, {"keep_alive": given}).keep_alive == seconds
