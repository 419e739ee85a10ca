"""A real server process, driven by OpenAI's own client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import unmask
from tests.support.operating import CHAT, Gate, eventually, in_process
from tests.support.servers import UNMASK, serving
from unmask.frontend.transcript import Transcript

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
    reply = http.post(CHAT, json={"messages": HELLO, "decoding": "plain", "extra_body": {"n": 2}, **asked, **ASK})
    assert re.findall(r"(\w+) is not applied", reply.text) == ["stop", "prediction", "best_of"]
    assert len(reply.json()["choices"]) == 2


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("completions", {"prompt": ["a"] * 65}, "at most 64"),
        ("completions", {"prompt": "\udfff", "echo": True, "max_tokens": 0}, "\ufffd"),
        ("completions", {"prompt": 1.5}, "a text or a list of token ids"),
        ("completions", {"prompt": "a", "guided_regex": "a", "structured_outputs": {"regex": "b"}}, "both are given"),
        ("completions", {"prompt": ["a", "a\n" * 600], "suffix": "", "max_tokens": 1}, '"warning"'),
        ("fim/completions", {"prompt": [9]}, "valid string"),
        ("fim/completions", {"prompt": "ret", "reasoning_effort": "low", "max_tokens": 1}, "is not applied"),
        ("fill", {"text": [dict.fromkeys(map(str, range(17)), 1)]}, "at most 16"),
    ],
)
def test_a_refusal_or_a_warning_says_what_is_wrong(route, body, said, http):
    assert said in http.post(f"/v1/{route}", content=json.dumps(body)).text


def test_asking_for_text_is_asking_for_no_format(http):
    update = "<|original_code|>\na\n<|/original_code|>\n<|update_snippet|>\na\n<|/update_snippet|>"
    body = {"messages": [{"role": "user", "content": update}], "response_format": {"type": "text"}}
    assert "warning" not in http.post("/v1/apply/completions", json=body).raise_for_status().json()


def test_a_suffix_does_not_go_with_messages(open_runtime):
    with pytest.raises(unmask.RequestError, match="suffix"):
        unmask.Model(open_runtime()).stream(HELLO, "a")


def test_frames_hold_an_echoed_prompt(open_runtime):
    stream = unmask.Model(open_runtime()).stream("Once", echo=True, diffusing=True, max_tokens=5)
    frames = [chunk.frame for chunk in stream if chunk.frame]
    assert (frames[0].tokens[0].state, frames[-1].text) == ("given", stream.reply().text)


@pytest.mark.parametrize(
    ("param", "value"),
    [
        *(("messages", v) for v in (None, [], "hi", [5], [{"role": "king", "content": "a"}], [{"role": "user"}])),
        *(("messages", [{"role": "user", "content": v}]) for v in (5, [{"type": "image_url"}])),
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
        ("structured_outputs", {"regexp": "a"}),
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
    assert "[" not in error["message"].partition(" is invalid")[0]


@pytest.mark.parametrize("prompt", [None, "", [], [259], [-1], [10**30], [1.5], ["a", 1], ["a"] * 65])
def test_a_bad_prompt_is_a_400(prompt, http):
    response = http.post("/v1/completions", content=json.dumps({"prompt": prompt}))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize("length", [600, 5_000_000])
def test_a_prompt_longer_than_the_context_names_the_limit(length, client):
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 512 tokens") as raised:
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


@pytest.mark.parametrize("stream", [False, True])
def test_text_streams_as_it_settles_and_a_hang_up_cancels(stream, watched):
    runtime, http = watched
    gate, body = Gate(runtime, after=10), {"messages": HELLO, "stream": stream, **ASK, **ENDLESS}
    if stream:
        with http.stream("POST", CHAT, json=body) as response:
            assert '"token_ids":[' in next(response.iter_lines())
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post(CHAT, json=body, timeout=0.5)
    eventually(lambda: gate.jobs and gate.jobs[0].cancelled)
    gate.open()
    eventually(lambda: runtime.engine.pool.available == runtime.backend.page_count)
    assert gate.jobs[0].passes <= 10


def test_the_model_card_names_the_decoding_in_use(watched):
    card = watched[1].get("/v1/models/default").json()
    assert (card["decoding"], card["decodings"]) == ("plain", ["verified", "plain"])


def test_a_failure_in_finishing_a_reply_leaves_nobody_waiting(watched, monkeypatch):
    monkeypatch.setattr(Transcript, "finish", lambda *_, **__: 1 / 0)
    response = watched[1].post(CHAT, json={"messages": HELLO, "max_tokens": 1})
    assert (response.status_code, response.headers.get("connection")) == (500, None)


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
