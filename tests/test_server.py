"""A real server process, driven by OpenAI's own client."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from operating import eventually, in_process

import unmask
from benchmarks.servers import UNMASK, serving

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": "tiny", "max_tokens": 60, "seed": 5, "temperature": 0.75}
ENDLESS = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def http(model_folder, denoiser_folder):
    with serving(
        *UNMASK, "--model", str(model_folder), "--denoiser", str(denoiser_folder), "--backend", "native"
    ) as server:
        yield server.client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def wanted(model_folder):
    with unmask.load(model_folder, backend="native", decoding="plain") as model:
        return model.chat(HELLO, max_tokens=60, seed=5, ignore_eos=True)


def test_chat(client, wanted):
    reply = client.chat.completions.create(messages=HELLO, extra_body=ENDLESS | {"decoding": "plain"}, **ASK)
    choice, usage = reply.choices[0], reply.usage
    assert (choice.message.content, choice.token_ids, choice.finish_reason) == (wanted.text, wanted.token_ids, "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (24, 60, 84)
    assert reply.timings.keys() == {"forward_passes", "queue_ms", "prompt_ms", "decode_ms"}
    assert reply.timings["forward_passes"] == 59


def test_the_streaming_helper_rebuilds_the_same_reply(client, wanted):
    with client.chat.completions.stream(messages=HELLO, extra_body={"ignore_eos": True}, **ASK) as stream:
        stream.until_done()
        message = stream.current_completion_snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", wanted.text)


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_on_the_wire(include_usage, http, wanted):
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": include_usage}, **ASK, **ENDLESS}
    response = http.post(CHAT, json=body)
    *events, done, empty = (event for event in response.text.split("\n\n") if not event.startswith(":"))
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]

    assert (done, empty) == ("data: [DONE]", "")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [token for choice in choices for token in choice["token_ids"]] == wanted.token_ids
    assert [choice["delta"].get("role") for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert (choices[-1]["delta"], choices[-1]["finish_reason"]) == ({}, "length")
    assert "timings" in chunks[-1]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks if "usage" in chunk] == [60] * include_usage


def test_completions_take_text_or_token_ids(client, open_runtime):
    ids = open_runtime().tokenizer.encode("Once upon")
    whole, by_ids = (client.completions.create(prompt=p, extra_body=ENDLESS, **ASK) for p in (["Once upon"], ids))
    chunks = client.completions.create(prompt="Once upon", stream=True, extra_body=ENDLESS, **ASK)
    assert whole.choices[0].text == by_ids.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks)
    assert by_ids.usage.prompt_tokens_details.cached_tokens == len(ids) - 1
    assert client.completions.create(model="tiny", prompt="a", extra_body=ENDLESS).usage.completion_tokens == 16


def test_many_clients_each_get_their_own_answer(client):
    def ask(seed):
        reply = client.chat.completions.create(messages=HELLO, extra_body=ENDLESS, **ASK | {"seed": seed})
        return reply.choices[0].token_ids

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(ask, range(16))) == list(map(ask, range(16)))


def test_models_and_health(client, http):
    assert [(model.id, model.context_length) for model in client.models.list()] == [("tiny", 512)]
    assert client.models.retrieve("mercury-2").id == "tiny"
    assert http.get("/health").json() == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="ask for tiny"):
        client.chat.completions.create(model="another", messages=HELLO)


def test_what_clients_really_send_is_accepted(http):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "reasoning_details": []},
        *HELLO,
    ]
    body = {
        "model": "mercury-coder",
        "messages": messages,
        "stop": None,
        "top_p": None,
        "top_k": -1,
        "n": 1,
        "user": "u",
    }
    reply = http.post(CHAT, json=body | {"max_tokens": 3, "max_completion_tokens": 16384, "ignore_eos": True}).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")
    assert "warning" not in reply


def test_what_is_not_applied_is_named(http):
    asked = {"best_of": 2, "modalities": ["text"], "guided_choice": ["a"], "stop": "a", "prediction": {"content": "a"}}
    reply = http.post(CHAT, json={"messages": HELLO, "decoding": "plain", **asked, **ASK}).json()
    assert re.findall(r"(\w+) is not applied", reply["warning"]) == ["stop", "prediction", "best_of"]


@pytest.mark.parametrize(
    ("param", "value"),
    [
        *(("messages", v) for v in (None, [], "hi", [5], [{"role": "king", "content": "a"}], [{"role": "user"}])),
        *(("messages", [{"role": "user", "content": v}]) for v in (5, "\ud800", [{"type": "image_url"}])),
        *(("temperature", v) for v in (-1, 3, "hot", float("nan"))),
        *(("max_tokens", v) for v in (0, 1.5, "many")),
        *(("stop", v) for v in (5, ["a"] * 65, ["a" * 999])),
        *(("decoding", v) for v in ("diffusion", "fast")),
        ("top_p", 1.1),
        ("top_k", -2),
        ("seed", "x"),
        ("stream_options", 3),
        *(("n", v) for v in (0, 17)),
        *(("response_format", v) for v in ("json", {"type": "json_schema", "json_schema": {"schema": {"type": 1}}})),
        *(("tools", v) for v in ({}, [{"type": "web_search"}], [{"function": {"name": "f"}}] * 257)),
        ("tool_choice", "sometimes"),
        ("top_logprobs", 21),
        ("logit_bias", {"word": 1}),
        ("prediction", {"content": 5}),
        ("diffusion", {"threshold": 0.5}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_malformed_request_is_a_400_that_names_the_parameter(param, value, stream, http):
    response = http.post(CHAT, content=json.dumps({"messages": HELLO, "stream": stream, param: value}))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize("prompt", [None, "", [], [259], [-1], [10**30], [1.5], ["a", 1], ["a"] * 65, "\udfff"])
def test_a_bad_prompt_is_a_400(prompt, http):
    response = http.post("/v1/completions", content=json.dumps({"prompt": prompt}))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize("length", [600, 5_000_000])
def test_a_prompt_longer_than_the_context_names_the_limit(length, client):
    with pytest.raises(openai.BadRequestError, match="context is 512 tokens") as raised:
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "a" * length}])
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    ("route", "content", "status"),
    [
        *((CHAT, content, 400) for content in (b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b"9" * 10_000)),
        ("/v1/nothing", b"{}", 404),
        ("/health", b"{}", 405),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_refusal_has_openais_shape(route, content, status, http):
    response = http.post(route, content=content, headers={"connection": "keep-alive"})
    assert (response.status_code, response.json()["error"].keys()) == (status, {"message", "type", "param", "code"})


@pytest.fixture
def watched(open_runtime):
    """A server in this process, whose engine can be reached."""
    runtime = open_runtime(decoding="plain")
    with in_process(runtime) as http:
        yield runtime, http


def hold_after_passes(runtime, count):
    """Returns the submitted jobs, and an event that lets the engine go on."""
    jobs, go_on, passes = [], threading.Event(), iter(range(10**6))
    run, submit = runtime.backend.run, runtime.engine.submit
    runtime.engine.submit = lambda job: jobs.append(job) or submit(job)
    runtime.backend.run = lambda segments: (next(passes) < count or go_on.wait(30)) and run(segments)
    return jobs, go_on


@pytest.mark.parametrize("stream", [False, True])
def test_text_streams_as_it_settles_and_a_hang_up_cancels(stream, watched):
    runtime, http = watched
    jobs, go_on = hold_after_passes(runtime, 10)
    body = {"messages": HELLO, "stream": stream, **ASK, **ENDLESS}
    if stream:
        with http.stream("POST", CHAT, json=body) as response:
            assert '"token_ids":[' in next(response.iter_lines())
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post(CHAT, json=body, timeout=0.5)
    eventually(lambda: jobs and jobs[0].cancelled)
    go_on.set()
    eventually(lambda: runtime.engine.pool.available == runtime.backend.page_count)
    assert jobs[0].passes <= 10


def test_a_failure_inside_reaches_the_client_as_an_error(watched):
    runtime, http = watched
    runtime.backend.run = lambda _: 1 / 0
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0)
    with pytest.raises(openai.InternalServerError, match="failed inside"):
        client.chat.completions.create(messages=HELLO, **ASK)
    with pytest.raises(openai.APIError, match="failed inside"):
        list(client.chat.completions.create(messages=HELLO, stream=True, **ASK))
    runtime.close()
    assert http.get("/health").status_code == 503
