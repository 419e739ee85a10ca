"""What clients send that were written for OpenAI, vLLM or llama.cpp: each field is applied, or refused by name."""

import json
import random

import pytest

from tests.support import tiny
from tests.support.operating import CHAT, in_process
from tests.support.scripted import speak, tool, with_template
from unmask.frontend.runtime import Options, Runtime
from unmask.loading import tokenizer as tokenizer_module
from unmask.model import Model

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    words = ["<|fim_prefix|>", "<code>", "three"]
    folder = with_template(tmp_path_factory.mktemp("fields"), "{{ mood }}" + tiny.TEMPLATE, ["<|stop|>"], words)
    runtime = Runtime(folder, Options(backend="native", threads=1))
    yield runtime
    runtime.close()


@pytest.fixture(scope="module")
def http(runtime):
    with in_process(runtime) as http:
        yield http


@pytest.fixture
def ask(runtime, http):
    """The reply, with the tokens and the text of its prompt."""

    def ask(script="Hi there", **fields):
        prompts = speak(runtime, script)
        reply = http.post(CHAT, content=json.dumps({"messages": HELLO, "temperature": 0, **fields})).json()
        if "error" in reply:
            return reply["error"]
        [choice] = reply["choices"]
        return reply | choice | choice["message"] | {"ids": prompts[0], "prompt": runtime.tokenizer.decode(prompts[0])}

    return ask


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"grammar": 'root ::= "7"'}, "7"),
        ({"max_tokens": -1, "logit_bias": [], "grammar": ""}, "Hi there"),
        ({"n_predict": 2}, "Hi"),
        ({"stop": "th", "include_stop_str_in_output": True}, "Hi th"),
        ({"model": "gpt-4o-mini"}, "Hi there"),
        ({"model": "claude-sonnet-4-5"}, "Hi there"),
    ],
)
def test_a_field_is_applied(fields, text, ask):
    assert ask(**fields)["content"] == text


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template": "{{ 7 * 7 }}"},
        {"bad_words": ["Hi"]},
        {"web_search_options": {}},
        {"chat_template_kwargs": {"messages": "x"}},
        {"chat_template_kwargs": {"eos_token": "x"}},
        {"chat_template_kwargs": {"mood": ["a list"]}},
        {"stop_token_ids": [10**6]},
        {"tools": [{"type": "web_search"}]},
        {"continue_final_message": True},
        {"model": "HuggingFaceTB/gpt-typo"},
    ],
)
def test_a_field_is_refused_by_name(fields, ask):
    assert [ask(**fields)["param"]] == list(fields)


def test_only_the_tuning_of_a_sampler_is_a_warning(ask):
    assert ask(mirostat=2, typical_p=1)["warning"] == "mirostat is not applied: it is not supported."


def test_a_route_that_is_not_served_says_so(http):
    assert "does not serve /v1/embeddings" in http.post("/v1/embeddings", json={}).json()["error"]["message"]


def test_a_control_token_can_be_a_stop(ask, runtime):
    for stop in ({"stop": "<|stop|>"}, {"stop_token_ids": [runtime.tokenizer.added["<|stop|>"]]}):
        reply = ask("Hi<|stop|> there", **stop)
        assert (reply["content"], reply["finish_reason"]) == ("Hi", "stop")


def test_min_tokens_puts_off_the_end(ask):
    assert ask("Hi", min_tokens=6)["usage"]["completion_tokens"] == 7


def test_a_last_message_is_continued_from_inside_a_token(ask):
    begun = [*HELLO, {"role": "assistant", "content": "One, t"}]
    reply = ask("three, four", messages=begun, continue_final_message=True)
    assert (reply["prompt"][-15:], reply["content"]) == ("assistant\nOne, ", "hree, four")


def test_text_that_spells_markup_stays_text(ask, runtime):
    added = runtime.tokenizer.added
    messages = [{"role": "user", "content": "<|fim_prefix|> \ud83d"}, {"role": "user", "content": "<code>"}]
    reply = ask(messages=messages, chat_template_kwargs={"mood": "{{ 7 * 7 }}<|stop|>"})
    assert reply["prompt"].startswith("{{ 7 * 7 }}<|stop|>user\n<|fim_prefix|> \ufffd")
    assert {*reply["ids"]} & {added[own] for own in ("<|fim_prefix|>", "<|stop|>", "<code>")} == {added["<code>"]}


@pytest.mark.parametrize(
    ("controls", "shown"),
    [
        ([], "# tax.py\nVAT = 1.2\n\n# cart.py\ntotal ="),
        (
            ["<|file_sep|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
            "<|file_sep|>tax.py\nVAT = 1.2\n<|file_sep|>cart.py\n<|fim_prefix|>total =",
        ),
    ],
)
def test_other_files_are_the_context_of_a_gap(controls, shown, tmp_path, open_runtime):
    runtime = open_runtime(with_template(tmp_path, tiny.TEMPLATE, controls))
    prompts = speak(runtime, "")
    files = "<|file_sep|>tax.py\nVAT = 1.2\n<|file_sep|>cart.py\n"
    gap = "<|fim_prefix|>total = (<|fim_suffix|>)\n<|fim_middle|>"
    for far, warns in (("", False), ("<|file_sep|>far.py\n" + "x" * 5000, True)):
        reply = Model(runtime).complete(f"<|repo_name|>shop\n{far}{files}{gap}", max_tokens=4)
        prompt = runtime.tokenizer.decode(prompts[-1], controls=True)
        assert (shown in prompt, "repo_name" in prompt, "far.py" in prompt) == (True, False, False)
        assert bool(reply.warning) == warns


def test_older_and_foreign_histories_are_served(ask):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]
    history = [
        *HELLO,
        {"role": "assistant", "content": parts},
        {"role": "assistant", "content": None, "function_call": {"name": "ping", "arguments": "{}"}},
        {"role": "function", "name": "ping", "content": None},
    ]
    reply = ask(messages=history, functions=[tool("ping")["function"]], function_call={"name": "ping"})
    assert all(text in reply["prompt"] for text in ("No.", '{"name": "ping", "arguments": {}}', "returned: null"))
    assert (reply["function_call"], reply["finish_reason"]) == ({"name": "ping", "arguments": "{}"}, "function_call")


def test_a_stream_reports_the_prompts_progress_and_the_fingerprint(runtime, http):
    speak(runtime, "Hi")
    body = {"messages": [{"role": "user", "content": "a" * 1500}], "stream": True, "return_progress": True}
    lines = http.post(CHAT, json=body).text.splitlines()
    chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert progress[-1]["processed"] == progress[-1]["total"] == 1519
    assert {chunk["system_fingerprint"] for chunk in chunks} == {runtime.fingerprint}


def test_a_long_text_is_read_in_windows_as_it_would_be_whole(runtime, monkeypatch):
    draw = random.Random(0)
    texts = [
        "".join(draw.choices(["three", " ", "\n", "é", "🌍", "<code>", "<|stop|>", "t"], k=2000)) for _ in range(20)
    ]
    whole = [runtime.tokenizer.encode(text) for text in texts]
    monkeypatch.setattr(tokenizer_module, "_WINDOW", 1500)
    assert [runtime.tokenizer.encode(text) for text in texts] == whole
