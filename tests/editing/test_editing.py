"""The editing routes and methods, through real clients, with a tiny model that says what each test needs."""

import json

import inceptionai
import openai
import pytest

from tests.support import tiny
from tests.support.golden import FOLDER
from tests.support.operating import in_process
from tests.support.scripted import speak, with_template
from unmask import Model, RequestError
from unmask.editing import update
from unmask.frontend.runtime import Options, Runtime

FIM, EDIT, APPLY = (f"/v1/{kind}/completions" for kind in ("fim", "edit", "apply"))
GAP = {"model": "mercury-edit-2", "prompt": "def add(a, b):\n    return ", "suffix": "\n\nprint(add(1, 2))\n"}
REGION = "    total = sum(xs)\n    return total"
REWRITE = "total = sum(values)\nreturn total\n```\nI renamed it."
REWRITTEN = "```\n    total = sum(values)\n    return total\n```"
FILE = "import a\r\n\r\n# Sorts by name.\r\ndef order(rows):\r\n\treturn sorted(rows)"
STEPS = "load()\ncheck()\nsave()\n"
DOUBTFUL = "begin()\nload()\n# check it\nsave()"
LONG = "".join(f"line_{number} = {number}\n" for number in range(3000))


def edit_message(region=REGION, before="def f(values):\n", after="f([])"):
    file = f"current_file_path: f.py\n{before}<|code_to_edit|>\n{region}<|cursor|>\n<|/code_to_edit|>\n{after}"
    return [{"role": "user", "content": f"<|current_file_content|>\n{file}\n<|/current_file_content|>"}]


def apply_message(original, snippet):
    content = f"<|original_code|>\n{original}\n<|/original_code|>\n\n<|update_snippet|>\n{snippet}\n<|/update_snippet|>"
    return [{"role": "user", "content": content}]


def events(response):
    *sent, done = (event.removeprefix("data: ") for event in response.text.split("\n\n") if event.startswith("data"))
    assert done == "[DONE]"
    return [json.loads(event) for event in sent]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("editing"), max_position_embeddings=2048)
    runtime = Runtime(folder, Options(backend="native", threads=1))
    yield runtime
    runtime.close()


@pytest.fixture(scope="module")
def http(runtime):
    with in_process(runtime) as http:
        yield http


@pytest.fixture
def mercury(http):
    with inceptionai.Inception(base_url=str(http.base_url), api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def say(runtime):
    return lambda text: speak(runtime, text)


@pytest.fixture
def middle(say):
    """The model first writes the prefix's last token again, and at the end runs on into the suffix."""
    return say(" a + b\n\nprint(add(1, 2))\n")


@pytest.mark.parametrize("decoding", ["plain", "verified"])
def test_fim_with_mercurys_client(decoding, mercury, middle):
    whole = mercury.fim.completions.create(**GAP, extra_body={"decoding": decoding})
    assert (whole.object, whole.choices[0].text, whole.choices[0].finish_reason) == ("text_completion", "a + b", "stop")
    chunks = list(mercury.fim.completions.create(**GAP, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices) == "a + b"
    assert chunks[-1].usage["completion_tokens"] == whole.usage.completion_tokens


def test_suffix_with_openais_client_takes_fims_defaults(http, say):
    say(" first_operand + second_operand\n\nmore")  # over OpenAI's 16 tokens
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0) as client:
        assert client.completions.create(**GAP).choices[0].text == "first_operand + second_operand"
        assert client.completions.create(**GAP | {"suffix": None}).choices[0].text == " first_operand +"


def test_litellms_text_completion(http, middle, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    asked = GAP | {"model": "text-completion-inception/mercury-edit-2"}
    assert litellm.text_completion(**asked, api_base=f"{http.base_url}/v1", api_key="unused").choices[0].text == "a + b"


def test_as_continue_and_zed_ask(http, runtime, middle):
    stops = ["<|endoftext|>", "/src/", "#- coding: utf-8", "```", "\n\n", "\n \n"]
    asked = {"prompt": f"<|fim_prefix|>{GAP['prompt']}", "suffix": "<|endoftext|>", "stop": stops, "stream": True}
    chunks = events(http.post("/v1/completions", json=asked | {"presence_penalty": 1.5, "nextEdit": False}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a + b"
    assert runtime.tokenizer.decode(middle[-1], controls=True) == GAP["prompt"][:-1]

    marked = "<|fim_prefix|>{prompt}<|fim_suffix|>{suffix}<|fim_middle|>".format(**GAP)
    reply = http.post("/v1/completions", json={"prompt": marked, "max_tokens": 64, "stop": ["<|fim_prefix|>"]}).json()
    assert reply["choices"][0]["text"] == "a + b"
    assert "fim_" not in runtime.tokenizer.decode(middle[-1])


@pytest.mark.parametrize("filling", ["", "a", "a + b + a * b - 1"])
def test_the_gap_has_no_fixed_size(filling, runtime, say):
    say(f"({filling})\nprint(2)")
    assert Model(runtime).complete("print(", suffix=")\nprint(2)").text == filling


def test_a_middle_has_the_files_newlines_and_control_spellings_stay_text(runtime, say):
    prompts = say("\n a(\n  1)\n}")
    assert Model(runtime).complete("// <|endoftext|>\r\nf {\r\n ", suffix="\r\n}\r\n").text == "a(\r\n  1)"
    assert 0 not in prompts[-1]


def test_a_model_with_fim_tokens_gets_its_own_whatever_was_sent(open_runtime, tmp_path):
    own = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"]
    runtime = open_runtime(with_template(tmp_path, tiny.TEMPLATE, controls=own), threads=1)
    prompts = speak(runtime, "1 + 2<fim_pad>more")
    assert Model(runtime).complete("[SUFFIX]\ny = x[PREFIX]x = ").text == "1 + 2"
    assert runtime.tokenizer.decode(prompts[-1], controls=True) == "<fim_prefix>x = <fim_suffix>\ny = x<fim_middle>"


@pytest.mark.parametrize("decoding", ["plain", "verified"])
def test_an_edit_is_exactly_the_fenced_region(decoding, mercury, say):
    say(REWRITE)
    reply = mercury.edit.completions.create(model="mercury", messages=edit_message(), extra_body={"decoding": decoding})
    assert (reply.object, reply.choices[0].finish_reason, reply.warning) == ("edit.completion", "stop", None)
    assert reply.choices[0].message.content == REWRITTEN


@pytest.mark.parametrize("diffusing", [False, True])
def test_an_edit_streams_as_chat_deltas(diffusing, http, say):
    say(REWRITE)
    asked = {"messages": edit_message(), "stream": True, "diffusing": diffusing, "stop": ["\n"]}
    chunks = events(http.post(EDIT, json=asked))
    assert [text for chunk in chunks if (text := chunk["choices"][0]["delta"].get("content"))][-1] == REWRITTEN
    assert chunks[-1]["warning"] == "stop is not applied: the code comes back whole."


@pytest.mark.parametrize("region", [REGION, f"\n{REGION}\n\n", REGION.replace("\n", "\r\n") + "\r", "", "```\nx\n```"])
@pytest.mark.parametrize("stream", [False, True])
def test_an_edit_that_is_cut_short_changes_nothing(region, stream, http, say):
    say(REWRITE)
    response = http.post(EDIT, json={"messages": edit_message(region), "max_tokens": 25, "stream": stream})
    choices = [chunk["choices"][0] for chunk in (events(response) if stream else [response.json()])]
    assert "".join(own["delta" if stream else "message"].get("content", "") for own in choices) == f"```\n{region}\n```"
    assert choices[-1]["finish_reason"] == "length"


@pytest.mark.parametrize(
    "written",
    ["total = sum(values)\nret", "```", "def f(values):\n  total = sum(xs)\n  return total\n```", "import this\n```"],
    ids=["no fence", "nothing", "the surroundings", "something else"],
)
def test_a_model_that_strays_changes_nothing(written, runtime, say):
    say(written)
    assert Model(runtime).edit(REGION, before="def f(values):\n").text == REGION


def test_an_edit_that_lacks_only_its_closing_fence_counts(runtime, say):
    say("total = sum(values)\nreturn total")
    assert Model(runtime).edit(REGION, "rename xs").text == REGION.replace("xs", "values")


def test_a_renaming_deletes_no_line(runtime, say):
    region = "size = w * h\nprint('a', box.a, a)\nreturn a"
    say("return w * h\n```")
    reply = Model(runtime).edit(region, history="-a = w * h\n+size = w * h")
    assert reply.text == "size = w * h\nprint('a', box.a, size)\nreturn size"


def test_an_edit_keeps_the_functions_that_the_model_leaves_out(runtime, say):
    region = "def a():\n    return 1\n\ndef b():\n    return 2\n\ndef c():\n    return 3"
    say("def b():\n    return 20\n```")
    assert Model(runtime).edit(region, "make b return 20").text == region.replace("2", "20")


@pytest.mark.parametrize("route", ["fim", "edit"])
def test_all_the_context_that_fits_is_read(route, open_runtime, tmp_path):
    runtime = open_runtime(tiny.write_model(tmp_path, max_position_embeddings=8192), threads=1)
    speak(runtime, "\n```")
    before = LONG[:4000]
    model = Model(runtime)
    reply = model.complete(before, suffix="\n") if route == "fim" else model.edit(REGION, before=before)
    assert (reply.usage.prompt_tokens > 2500, reply.warning) == (True, None)


def test_an_instruction_reaches_the_model_and_a_region_may_hold_a_fence(http, runtime, say):
    prompts = say("```sh\nmake all\n```\n````")
    asked = {"messages": edit_message("```\nmake\n```"), "instruction": "name the target"}
    assert http.post(EDIT, json=asked).json()["choices"][0]["message"]["content"] == "```\n```sh\nmake all\n```\n```"
    assert "name the target" in runtime.tokenizer.decode(prompts[-1])


def test_the_region_is_the_draft(runtime, say):
    region = LONG[:300].strip()
    say(f"{region}\n```")
    assert Model(runtime).edit(region, temperature=0).tokens_per_pass > 5


@pytest.mark.parametrize("route", [FIM, EDIT])
def test_far_context_goes_first_with_a_warning(route, http, runtime, say):
    prompts = say("\n```")
    asked = {"prompt": LONG, "suffix": LONG} if route == FIM else {"messages": edit_message(REGION, LONG, LONG)}
    assert "Far context was left out" in http.post(route, json=asked).json()["warning"]
    read = runtime.tokenizer.decode(prompts[-1])
    assert ("line_2999 = 2999" in read, "\nline_0 = 0\n" in read, "line_1500" in read) == (True, True, False)


def test_typing_in_a_long_file_reuses_the_cache(runtime, say):
    say("x\n\n")
    replies = [Model(runtime).complete(LONG + "x" * typed, suffix="\n") for typed in range(2, 12)]
    assert sum(reply.usage.prompt_tokens - reply.usage.cached_tokens < 40 for reply in replies) >= 8


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"stream": True, "diffusing": True}])
def test_apply_gives_the_whole_file_without_the_model(more, http, say):
    prompts = say("")
    snippet = "import a\nimport b\n# ... existing code ..."
    response = http.post(APPLY, json={"messages": apply_message(FILE, snippet), "max_tokens": 3, **more})
    choices = [chunk["choices"][0] for chunk in (events(response) if more else [response.json()])]
    text = "".join(choice["delta" if more else "message"].get("content", "") for choice in choices)
    assert (text, choices[-1]["finish_reason"], prompts) == (FILE.replace("t a", "t a\r\nimport b"), "stop", [])


@pytest.mark.parametrize("decoding", ["plain", "verified"])
def test_a_doubtful_comment_needs_the_models_agreement(decoding, runtime, http, say):
    say(" yes")
    reply = Model(runtime).apply(STEPS, DOUBTFUL, decoding=decoding)
    assert (reply.text, reply.warning) == (f"begin()\n{STEPS}", None)
    say(" no")
    response = http.post(APPLY, json={"messages": apply_message(STEPS, DOUBTFUL), "decoding": decoding, "stream": True})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "unclear_update")
    assert "may or may not stand for line 2 (`check()`)" in response.json()["error"]["message"]


def test_apply_takes_a_file_far_beyond_the_context(runtime):
    reply = Model(runtime).apply(LONG, "// ... existing code ...\nline_1500 = None\n// ... existing code ...")
    assert (reply.text, reply.warning) == (LONG.replace("= 1500", "= None"), None)


@pytest.mark.parametrize("family", ["llada", "sdar", "nemotron-diffusion"])
def test_diffusion_models_do_all_three(family, open_runtime):
    model = Model(open_runtime(FOLDER / family, threads=1, decoding="diffusion"))
    filled = model.complete(LONG + "x = ", suffix="\ny = 2\n", max_tokens=4, stop=[])
    assert (0 < filled.usage.prompt_tokens < model.context, "Far context" in filled.warning) == (True, True)
    assert model.edit("x = 1", max_tokens=4).text == "x = 1"
    assert model.apply(STEPS, "load()\nsave()").text == "load()\nsave()\n"


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        (FIM, {"suffix": "x"}, "prompt", "required"),
        (FIM, {"prompt": "x", "suffix": 3}, "suffix", "string"),
        (FIM, {"prompt": "x", "echo": True}, "echo", "leave it out"),
        (FIM, {"prompt": "x", "decoding": "diffusion"}, "decoding", "not a diffusion"),
        ("/v1/completions", {"prompt": [5, 6], "suffix": "x"}, "suffix", "as text"),
        (EDIT, {"messages": [{"role": "user", "content": "Fix it."}]}, "messages", "<|code_to_edit|>"),
        (EDIT, {"messages": edit_message(LONG[:1200])}, "messages", "context of 2048"),
        (EDIT, {"messages": edit_message(LONG)}, "messages", "context length is 2048"),
        (APPLY, {"messages": edit_message()}, "messages", "<|original_code|>"),
        (APPLY, {"messages": apply_message("\n" * (update.MAX_LINES + 1), "x")}, "messages", "100,000 lines"),
        (APPLY, {"messages": apply_message("x", "[1]" * update.MAX_SYMBOLS)}, "messages", "words and punctuation"),
        (APPLY, {"messages": apply_message(STEPS, "other()")}, "messages", "nothing says where `other()` goes"),
    ],
    ids=range(12),
)
def test_bad_input_is_refused_before_the_stream_begins(route, body, param, words, http):
    response = http.post(route, json=body | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


def test_the_python_api_checks_its_arguments(runtime):
    with pytest.raises(RequestError, match="update is invalid"):
        Model(runtime).apply("x", b"\xff")
