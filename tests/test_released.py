"""What release 2e30347 promised: its stored files open whole, and a program that follows its docs works."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from fastapi.testclient import TestClient

import unmask
from tests.support import golden, tiny
from tests.support.servers import UNMASK, serving
from unmask.cli import app
from unmask.cli.terminal.keyboard import open_history
from unmask.library.residents import Residents
from unmask.server.app import create_app
from unmask.storage import TensorFile
from unmask.training.corpus import Corpus

STORED = Path(__file__).parent / "released"
CONVERSATIONS = STORED / "run" / "conversations.jsonl"
ON_ONE_CORE = ("--backend", "native", "--device", "cpu", "--threads", 1)
LOADING = (*ON_ONE_CORE, "--weights", "int8", "--context", 4096)
KEY = "released-key"
MESSAGES = [{"role": "user", "content": "Name three rivers."}]
TOOL = {"type": "function", "function": {"name": "ping", "parameters": {"const": {}}}}
UPDATE = "# ... existing code ...\nb = 2\nc = 3\nd = 4\n# ... existing code ..."


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """The model of the stored files, with room for the prompts that editing and tools need."""
    folder = shutil.copytree(golden.FOLDER / "dflash" / "target", tmp_path_factory.mktemp("released") / "parent")
    tiny.edit_json(folder / "config.json", max_position_embeddings=4096)
    return folder


@pytest.fixture(scope="module")
def converted(parent):
    """Moved as the docs say: with its parent's files copied into its folder."""
    folder = shutil.copytree(parent, parent.with_name("converted"))
    return shutil.copytree(STORED / "converted", folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def model(parent):
    options = {"variant": None, "decoding": "auto", "denoiser": "none", "weights": "int8", "context": 4096}
    with unmask.load(str(parent), backend="native", device="cpu", threads=1, prefix_cache_mb=0, **options) as model:
        yield model


@pytest.fixture(scope="module")
def server(parent):
    model = ("--model", parent, "--decoding", "verified", "--denoiser", STORED / "denoiser", "--prefix-cache-mb", 8)
    access = ("--host", "127.0.0.1", "--api-key", KEY, "--allow-host", "a.example,b.example", "--allow-origin", "*")
    limits = ("--max-requests", 16, "--client-timeout", 60, "--drain-timeout", 1)
    with serving(*UNMASK, *map(str, (*model, *LOADING, *access, *limits))) as started:
        started.client.headers["authorization"] = f"Bearer {KEY}"
        yield started.client


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        assert not app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return run


def lacking(value, names):
    return [name for name in names.split() if not (name in value if isinstance(value, dict) else hasattr(value, name))]


class TestStoredFiles:
    def test_a_denoiser_opens_and_changes_no_answer(self, parent):
        def answer(**options):
            with unmask.load(parent, backend="native", threads=1, **options) as model:
                return model.chat(MESSAGES, temperature=0, max_tokens=8).token_ids

        assert answer(denoiser=STORED / "denoiser") == answer(decoding="plain") != []

    def test_a_converted_model_answers_as_it_did(self, converted):
        wanted = json.loads((converted / "answer.json").read_text())
        with unmask.load(converted, backend="native", weights="float32", threads=1) as model:
            reply = model.chat("River 7?", temperature=0, max_tokens=12, logprobs=True)
        assert reply.token_ids == wanted["token_ids"]
        assert [own.logprob for own in reply.logprobs] == pytest.approx(wanted["logprobs"], abs=1e-3)

    def test_training_text_holds_every_answer(self, open_runtime, parent):
        tokenizer = open_runtime(parent, threads=1).tokenizer
        corpus = list(Corpus(STORED / "run" / "unfinished" / "text"))
        answers = {tokenizer.decode(answer.tokens[answer.prompt_length :].tolist()) for answer in corpus}
        given = {json.loads(line)["messages"][1]["content"] for line in CONVERSATIONS.read_text().splitlines()}
        assert answers < given
        assert len(answers) == len(given) - 1  # one is held out
        for answer in corpus:
            assert (
                answer.likeliest.shape == answer.probabilities.shape == (len(answer.tokens) - answer.prompt_length, 8)
            )
            assert answer.states.shape == (len(answer.tokens) - 1, 1, 64)

    @pytest.mark.parametrize("steps", [2, 3])
    def test_an_unfinished_run_resumes(self, steps, cli, parent, tmp_path):
        shutil.copytree(STORED / "run" / "unfinished", tmp_path / "out" / "unfinished")
        text = ("--conversations", CONVERSATIONS, "--from", STORED / "denoiser")
        cli("train", parent, *text, "--steps", steps, "--out", "out", *ON_ONE_CORE)
        result = TensorFile(tmp_path / "out" / "denoiser.safetensors")
        wanted = TensorFile(STORED / "run" / "result.safetensors")
        [leg] = json.loads(result.metadata["legs"])
        assert (leg["steps"], leg["prompts"]) == (steps, 5)
        assert set(result) == set(wanted)
        assert all(np.array_equal(result.read(name), wanted.read(name)) for name in wanted) == (steps == 2)

    def test_the_chat_history_is_recalled(self, monkeypatch, tmp_path):
        shutil.copy(STORED / "chat-history-1", tmp_path)
        monkeypatch.setenv("UNMASK_HOME", str(tmp_path))
        assert list(open_history().load_history_strings()) == ["Écris 二行:\none\ntwo", "Name a river."]


class TestDocumentedPython:
    def test_a_reply(self, model):
        assert (model.name, model.decoding, model.context) == ("parent", "verified", 4096)
        reply = model.chat(MESSAGES, max_tokens=3, ignore_eos=True, n=2, logprobs=True, top_logprobs=2)
        assert (reply.finish_reason, len(reply.others), len(reply.token_ids)) == ("length", 1, 3)
        assert not lacking(reply, "text tool_calls prompt_logprobs tokens_per_pass warning reasoning_summary blanks")
        assert not lacking(reply.usage, "prompt_tokens completion_tokens cached_tokens reasoning_tokens")
        assert not lacking(reply.timings, "forward_passes queue_ms prompt_ms decode_ms")
        assert not lacking(reply.logprobs[0], "token_id bytes logprob top")
        parts = (reply, reply.usage, reply.timings, reply.logprobs[0])
        assert tuple(map(type, parts)) == (unmask.Reply, unmask.Usage, unmask.Timings, unmask.Logprob)

    def test_a_stream(self, model):
        stream = model.stream(MESSAGES, max_tokens=3, seed=1, diffusing=True)
        chunk = [chunk for chunk in stream if chunk.frame and chunk.frame.tokens][-1]
        assert not lacking(chunk, "text token_ids tool_calls logprobs prompt_logprobs index")
        assert not lacking(chunk.frame, "text progress passes elapsed_ms first")
        assert not lacking(chunk.frame.tokens[0], "text state confidence settled_in")
        parts = (model, stream, chunk, chunk.frame, chunk.frame.tokens[0])
        assert all(map(isinstance, parts, (unmask.Model, unmask.Stream, unmask.Chunk, unmask.Frame, unmask.FrameToken)))
        assert stream.reply().text == model.chat("Name three rivers.", max_tokens=3, seed=1).text
        stream.close()

        greedy = {"max_tokens": 3, "temperature": 0}
        for prompt in ("The capital of Peru is", [40, 41]):
            assert model.stream(prompt, **greedy).reply().text == model.complete(prompt, **greedy).text

    def test_a_tool_call(self, model):
        [call] = model.chat(MESSAGES, tools=[TOOL], tool_choice="required", parallel_tool_calls=False).tool_calls
        assert isinstance(call, unmask.ToolCall)
        assert (call.index, bool(call.id), call.name, json.loads(call.arguments)) == (0, True, "ping", {})

    def test_editing_and_filling(self, model, converted):
        assert model.complete("def add(a, b):\n    return ", suffix="\n", max_tokens=3).usage.completion_tokens
        assert model.edit("x = 1", "rename x", before="", after="", history="", max_tokens=1).text == "x = 1"
        assert model.apply("a = 1\nb = 2\nd = 4\n", UPDATE).text == "a = 1\nb = 2\nc = 3\nd = 4\n"

        filler = unmask.load(converted, backend="native", threads=1)
        reply = filler.fill(["def area(r): return ", {"min_tokens": 0, "max_tokens": 12}, "\n"])
        assert reply.text == f"def area(r): return {reply.blanks[0]}\n"
        filler.close()

    def test_an_error(self, model):
        with pytest.raises(unmask.RequestError) as refusal:
            model.complete([40] * 5000)
        assert isinstance(refusal.value, unmask.UnmaskError)
        assert (refusal.value.param, refusal.value.code) == ("prompt", "context_length_exceeded")


@pytest.mark.parametrize(
    ("family", "diffusion"),
    [
        ("llada", {"block_length": 4, "canvas_length": 8, "threshold": 0.9, "cache": "dual", "score": "margin"}),
        ("dream", {"steps_per_block": 3, "schedule": "floored", "cache": "prefix", "score": "random"}),
        ("sdar", {"sub_block_length": 2, "grid": "prompt_end", "entropy_bound": 0.1, "cache": "exact"}),
        ("llada2-moe", {"editing_threshold": 0.9, "editing_steps": 2, "cache": "none", "score": "leftmost"}),
    ],
)
def test_the_documented_diffusion_settings(family, diffusion):
    variant = "2.1" if family == "llada2-moe" else None
    with unmask.load(golden.FOLDER / family, variant=variant, backend="native", threads=1) as model:
        reply = model.complete([40, 41], diffusion=diffusion, max_tokens=4, ignore_eos=True)
    assert (len(reply.token_ids), reply.warning) == (4, None)


class TestDocumentedRoutes:
    @pytest.fixture
    def post(self, server):
        return lambda route, **body: server.post(route, json=body).raise_for_status().json()

    def test_what_the_server_says_of_itself(self, server):
        for route in ("/", "/health", "/metrics", "/openapi.json", "/v1/models/parent"):
            assert server.get(route).status_code == 200
        for route in ("models", "chat/completions/models", "fim/completions/models", "edit/completions/models"):
            [listed] = server.get(f"/v1/{route}").json()["data"]
            assert not lacking(listed, "id decoding decodings supported_endpoints")

    def test_the_metrics_keep_their_names(self, server, post):
        post("/v1/completions", prompt="a", max_tokens=2)
        names = """num_requests_running num_requests_waiting kv_cache_usage_perc prompt_tokens_total
            generation_tokens_total prefix_cache_queries_total prefix_cache_hits_total num_preemptions_total
            time_to_first_token_seconds e2e_request_latency_seconds request_queue_time_seconds
            request_prefill_time_seconds request_decode_time_seconds request_prompt_tokens request_generation_tokens
            request_success_total"""
        own = "request_tokens_per_pass forward_passes_total http_requests_total"
        wanted = {f"vllm:{name}" for name in names.split()} | {f"unmask:{name}" for name in own.split()}
        assert wanted <= set(re.findall(r"^# TYPE (\S+)", server.get("/metrics").text, re.MULTILINE))

    @pytest.mark.parametrize("effort", ["none", "instant", "minimal", "low", "medium", "high", "xhigh", "max"])
    def test_each_reasoning_effort(self, effort, post):
        mercurys = {"realtime": True, "reasoning_summary_wait": True}
        reply = post("/v1/chat/completions", messages=MESSAGES, reasoning_effort=effort, max_tokens=200, **mercurys)
        thought = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
        assert bool(thought) == (effort not in ("none", "instant"))

    def test_chat_applies_every_setting(self, post):
        length = {"max_completion_tokens": 3, "n": 2, "stop": ["\n\n"], "ignore_eos": True}
        sampling = {"temperature": 1, "min_p": 0.01, "top_k": -1, "top_p": 0.9, "seed": 1, "logit_bias": {"40": 1}}
        penalties = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1}
        shown = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
        speed = {"prediction": {"content": "Nile"}, "decoding": "verified", "cache_prompt": False}
        settings = length | sampling | penalties | shown | speed
        reply = post("/v1/chat/completions", model="mercury-2", messages=MESSAGES, **settings)
        assert "warning" not in reply
        assert [lacking(choice, "message logprobs token_ids") for choice in reply["choices"]] == [[], []]
        assert not lacking(reply["usage"], "prompt_tokens_details completion_tokens_details")
        assert not lacking(reply["timings"], "forward_passes queue_ms prompt_ms decode_ms")

        reasoning = {"reasoning_effort": "low", "reasoning_summary": True, "max_tokens": 40}
        reply = post("/v1/chat/completions", model="default", messages=MESSAGES, **reasoning)
        assert not lacking(reply["reasoning_summary"], "content status")

    @pytest.mark.parametrize(
        "format",
        [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}},
            {"structured_outputs": {"json": {"const": 7}}},
            {"structured_outputs": {"regex": "7"}},
            {"structured_outputs": {"choice": ["7"]}},
            {"structured_outputs": {"grammar": 'root ::= "7"'}},
            {"guided_json": {"const": 7}},
            {"guided_regex": "7"},
            {"guided_choice": ["7"]},
            {"guided_grammar": 'start: "7"'},
        ],
        ids=str,
    )
    def test_structured_output(self, format, post):
        reply = post("/v1/chat/completions", model="unmask", messages=MESSAGES, **format)
        assert reply["choices"][0]["message"]["content"] == "7"

    @pytest.mark.parametrize(
        "format", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}], ids=str
    )
    def test_any_json_object(self, format, post):
        reply = post("/v1/chat/completions", messages=MESSAGES, max_tokens=2, **format)
        assert reply["choices"][0]["message"]["content"].startswith("{")

    def test_frames(self, server):
        streaming = {"stream": True, "diffusing": True, "stream_options": {"include_usage": True}}
        lines = server.post("/v1/chat/completions", json={"messages": MESSAGES, "max_tokens": 3} | streaming).text
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines.splitlines() if line.startswith("data: {")]
        frame = [chunk["diffusion_meta"] for chunk in chunks if "diffusion_meta" in chunk][-1]
        assert not lacking(frame, "diffusion_progress pass elapsed_ms first tokens")
        assert chunks[-1]["usage"]["completion_tokens"]

    def test_completions_and_tokens(self, post):
        tokens = post("/tokenize", prompt="Peru", add_special_tokens=False)
        assert (tokens["count"], tokens["max_model_len"]) == (len(tokens["tokens"]), 4096)
        assert post("/detokenize", tokens=tokens["tokens"]) == {"prompt": "Peru"}
        reply = post("/v1/completions", prompt=[tokens["tokens"]] * 2, echo=True, logprobs=1, max_tokens=0)
        assert [choice["text"] for choice in reply["choices"]] == ["Peru", "Peru"]
        for route in ("/v1/completions", "/v1/fim/completions"):
            assert "text" in post(route, prompt="a = ", suffix="\nb = 2", max_tokens=2)["choices"][0]

    def test_edit_and_apply(self, post):
        def answer(route, tagged, **settings):
            content = "\n".join(f"<|{tag}|>\n{text}\n<|/{tag}|>" for tag, text in tagged.items())
            reply = post(f"/v1/{route}/completions", messages=[{"role": "user", "content": content}], **settings)
            return reply["choices"][0]["message"]["content"]

        assert answer("edit", {"code_to_edit": "x = 1"}, instruction="rename x", max_tokens=1) == "```\nx = 1\n```"
        merged = answer("apply", {"original_code": "a = 1\nb = 2\nd = 4", "update_snippet": UPDATE})
        assert merged == "a = 1\nb = 2\nc = 3\nd = 4"

    def test_fill(self, converted, open_runtime):
        client = TestClient(create_app(Residents(open_runtime(converted, threads=1))))
        body = {"text": "It is ___ today.", "max_tokens": 2, "diffusion": {"threshold": 0.9, "block_length": 4}}
        [choice] = client.post("/v1/fill", json=body).json()["choices"]
        assert choice["text"] == f"It is {choice['blanks'][0]} today."


class TestDocumentedCommands:
    def test_run_and_chat(self, cli, parent, server):
        asking = ("--system", "Answer in French.", "--temperature", 0, "--max-tokens", 4)
        local = ("--model", parent, "--decoding", "plain", "--denoiser", "none", *LOADING)
        remote = ("--url", server.base_url, "--api-key", KEY)
        answer = cli("run", "Shorten:", *asking, *local, stdin="one two")
        assert answer.strip()
        assert cli("run", "Shorten:\n\none two", *asking, *remote) == answer
        script = "Hello\n/new\nHello\n/exit\n"
        assert cli("chat", *asking, *local, stdin=script) == cli("chat", *asking, *remote, stdin=script) != ""

    def test_train_convert_and_fill(self, cli, parent, tmp_path):
        (tmp_path / "prompts.txt").write_text("Name a river.\nName a town.\n")
        budget = ("--minutes", 1, "--steps", 1, "--accumulate", 2, "--weights", "int8", *ON_ONE_CORE)
        assert "Saved" in cli("train", parent, "--prompts", "prompts.txt", "--out", "denoiser", "--overwrite", *budget)
        convert = ("convert", parent, "--conversations", CONVERSATIONS, "--out", "my-diffusion", *budget)
        assert "Saved" in cli(*convert, "--all-weights")
        assert "Saved" in cli(*convert, "--block", 4, "--rank", 2, "--overwrite")
        filled = cli("fill", "It is ___ today.", "--model", "my-diffusion", "--block-length", 4, "--threshold", 0.9)
        assert filled.startswith("It is ")
        assert filled.endswith(" today.\n")

    def test_bench_eval_and_rank(self, cli, parent, server, monkeypatch, tmp_path):
        monkeypatch.setenv("OWN_KEY", KEY)
        endpoint = ("--url", server.base_url.join("/v1"), "--model", "parent", "--key-env", "OWN_KEY", "--name", "own")
        record = ("--hardware", "a CPU", "--price", "1,2", "--tokenizer", parent, "--extra", '{"decoding":"plain"}')
        shared = (*endpoint, *record, "--timeout", 60, "--stall", 60, "--retries", 0, "--concurrency", 1)
        cli(
            "bench", *shared, "--lengths", "4,8", "--requests", 1, "--workload", "prose", "--seed", 1, "--out", "r.json"
        )
        cli("eval", "wifi", *shared, "--limit", 1, "--max-tokens", 4, "--run-code")
        cli("rank", "r.json", "eval.json", "--published")

        result = json.loads((tmp_path / "r.json").read_text())
        assert not lacking(result, "version date settings endpoints rows complete")
        rates = "tokens_per_s sustained_tokens_per_s throughput_tokens_per_s after_first_chunk_tokens_per_s"
        counts = "requests samples failed looping setbacks flags"
        assert not lacking(result["rows"][0], f"first_answer_s completion_s longest_stall_s {rates} {counts}")
        assert {"r.csv", "rank.html", "rank.csv"} <= {path.name for path in tmp_path.iterdir()}

    @pytest.mark.parametrize(
        "line",
        [
            "serve --replicas 2 --port 8080 --variant 2.1",
            "run Hello --variant mdlm",
            "chat --variant bd3lm",
            "fill ___ --variant mdlm --backend torch --device cuda --weights bfloat16 --threads 2 --context 64",
            "convert MODEL --from earlier --prompts prompts.txt --out my-diffusion",
            "eval suite gsm8k=gsm8k.jsonl --out eval.json",
        ],
    )
    def test_what_needs_a_cluster_or_another_model_is_understood(self, line):
        name, *arguments = line.split()
        understood = typer.main.get_command(app).get_command(None, name).make_context(name, arguments.copy())
        assert arguments[-1] in map(str, understood.params.values())
