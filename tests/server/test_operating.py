"""The key, foreign pages, the queue, slow clients, metrics, the log and stopping."""

import contextlib
import itertools
import json
import logging
import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support import tiny
from tests.support.operating import ASK, CHAT, Gate, connected, eventually, head, in_process, metric
from tests.support.servers import UNMASK
from unmask import UnmaskError
from unmask.server.http import keep_alive, limits
from unmask.server.http.auth import Auth

KEY = {"authorization": "Bearer sesame"}


@pytest.fixture
def runtime(open_runtime):
    return open_runtime(threads=1)


def sdk(http, key="unused", max_retries=0):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=key, max_retries=max_retries)


def chat(client, **more):
    return client.chat.completions.create(model="tiny", messages=ASK["messages"], max_tokens=20, seed=1, **more)


def test_the_key_guards_every_route_but_health_and_the_playground(runtime):
    with in_process(runtime, Auth(["sesame\r\n"])) as http:
        paths = http.get("/openapi.json", headers=KEY).json()["paths"]
        guarded = [(method, path) for path, methods in paths.items() for method in methods if path != "/health"]
        assert len(guarded) > 10
        for method, path in [*guarded, ("get", "/nothing"), ("get", "/health/"), ("post", f"/health/..{CHAT}")]:
            assert http.request(method, path).status_code == 401, path
        for wrong in (b"sesame", b"Bearer", b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"Bearer s\xe9same"):
            assert http.get("/v1/models", headers={b"authorization": wrong}).status_code == 401
        assert [http.get("/v1/models", headers={"x-api-key": k}).status_code for k in ("sesame", "", "s")] == [
            200,
            401,
            401,
        ]
        assert http.delete("/v1/responses/1").status_code == 401
        assert http.get("/playground/%2e%2e/v1/models").status_code == 404
        assert [http.get(path).status_code for path in ("/health", "/")] == [200, 200]
        assert chat(sdk(http, "sesame")).choices
        with pytest.raises(openai.AuthenticationError) as refusal:
            chat(sdk(http, "wrong"))
        assert (refusal.value.type, refusal.value.code) == ("authentication_error", "invalid_api_key")


def test_a_foreign_page_cannot_drive_the_server(runtime):
    with in_process(runtime, Auth(hosts=["LLM.example.com:443"])) as http:

        def status(**headers):
            return http.post(
                CHAT, content=json.dumps(ASK), headers={"content-type": "text/plain", **headers}
            ).status_code

        for host in ("localhost:1", "[::1]:8000", "10.0.0.7", "unmask", "host.docker.internal", "llm.Example.com."):
            assert status(host=host) == status(host=host, origin=f"https://{host.lower()}") == 200, host
        for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "evil.example#@localhost"):
            assert status(host=host) == status(host=host, origin=f"http://{host}") == 403, host
        for origin in ("https://evil.example", "null", "http://127.0.0.1:1", f"{http.base_url}.evil.example", ""):
            assert status(origin=origin) == 403, origin
        preflight = http.options(CHAT, headers={"origin": "https://a.example", "access-control-request-method": "POST"})
        assert "access-control-allow-origin" not in preflight.headers


def test_cors_is_for_the_named_origins_and_still_needs_the_key(runtime):
    with in_process(runtime, Auth(["sesame"], origins=["https://App.example/"], exposed=True)) as http:
        ours = {"origin": "https://app.example", "host": "any.example"}
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        responses = [http.options(CHAT, headers=ours | asking)]
        responses += [http.post(CHAT, json=ASK, headers=ours | key) for key in (KEY, {})]
        assert [response.status_code for response in responses] == [200, 200, 401]
        assert {response.headers["access-control-allow-origin"] for response in responses} == {"https://app.example"}
        assert http.post(CHAT, json=ASK, headers=KEY | {"origin": "https://other.example"}).status_code == 403


@pytest.mark.parametrize(
    "wrong",
    [{"keys": ["k", ""]}, {"keys": ["clé"]}, {"hosts": ["https://a.example"]}, {"origins": ["a.example"]}],
    ids=str,
)
def test_a_setting_that_could_never_match_is_refused_at_the_start(wrong):
    with pytest.raises(UnmaskError):
        Auth(**wrong)


def test_64_clients_are_all_served_and_neighbours_change_no_answer(open_runtime, denoiser_folder):
    runtime = open_runtime(denoiser=denoiser_folder, threads=1)
    bodies = [{"prompt": tiny.tokens(1 + 7 * n, n % 5), "seed": n, "return_token_ids": True} for n in range(64)]
    with in_process(runtime) as http, ThreadPoolExecutor(64) as threads:

        def answer(body):
            return http.post("/v1/completions", json=body).raise_for_status().json()["choices"]

        gate, together = Gate(runtime), threads.map(answer, bodies)
        eventually(lambda: runtime.engine.load().running + runtime.engine.load().waiting == 64)
        gate.open()
        assert list(together) == [answer(body | {"cache_prompt": False}) for body in bodies]


def test_a_full_queue_gets_a_429_that_clients_retry(runtime):
    gate = Gate(runtime)
    with in_process(runtime, max_requests=3) as http, ThreadPoolExecutor(4) as threads:
        held = [threads.submit(chat, sdk(http)) for _ in range(3)]
        eventually(lambda: metric(http, "vllm:num_requests_running") + metric(http, "vllm:num_requests_waiting") == 3)
        refusal = http.post(CHAT, json=ASK)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "2")
        assert refusal.json()["error"]["code"] == "rate_limit_reached"
        assert http.get("/health").is_success
        patient = threads.submit(chat, sdk(http, max_retries=2))
        eventually(lambda: metric(http, "unmask:http_requests_total", status="429") == 2)
        gate.open()
        assert len({request.result().choices[0].message.content for request in (*held, patient)}) == 1


def test_requests_for_many_answers_cannot_multiply_the_queue(runtime, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_ANSWERS", 20)
    gate, many = Gate(runtime), ASK | {"n": 16, "stream": True}
    with in_process(runtime) as http, http.stream("POST", CHAT, json=ASK | {"stream": True}):
        eventually(lambda: runtime.engine.load().running)
        with http.stream("POST", CHAT, json=many) as first:
            assert (first.status_code, http.post(CHAT, json=many).status_code) == (200, 429)
        gate.open()


def test_bodies_in_hand_are_bounded_in_bytes_too(runtime, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 10_000)
    with in_process(runtime) as http:
        with connected(http, head(20_000) + b" " * 9_990):
            eventually(lambda: http.post(CHAT, json=ASK).status_code == 429)
        eventually(lambda: http.post(CHAT, json=ASK).is_success)


def heard_until_dropped(connection, dribble):
    connection.settimeout(0.05)
    heard, deadline = b"", time.monotonic() + 20
    with contextlib.suppress(ConnectionError):
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                if not (piece := connection.recv(1 << 16)):
                    return heard
                heard += piece
                continue
            connection.sendall(dribble)
        pytest.fail("the connection stayed open")
    return heard


@pytest.mark.parametrize(
    ("sent", "dribble", "status"),
    [
        (b"", b"", b""),
        (b"GET /health HTTP/1.1\r\nX: ", b"x", b""),
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /", b"x", b"200"),
        (head(10_000), b" ", b"408"),
        (head(1 << 40), b" ", b"413"),
    ],
    ids=["silent", "headers", "the next request", "body", "a refused body"],
)
def test_a_slow_client_is_dropped_and_holds_no_place(sent, dribble, status, runtime):
    with in_process(runtime, max_requests=1, timeout_s=0.3) as http, connected(http, sent) as connection:
        assert heard_until_dropped(connection, dribble)[9:12] == status
        assert http.post(CHAT, json=ASK).is_success


def test_a_client_that_stops_reading_is_dropped_and_holds_no_pages(runtime):
    wordy = {"stream": True, "max_tokens": 480, "n": 16, "logprobs": True, "top_logprobs": 20, "decoding": "plain"}
    body = json.dumps(ASK | wordy).encode()
    with in_process(runtime, timeout_s=0.3) as http, connected(http, head(len(body)) + body, receive_buffer=1024):
        closing = httpx.Client(base_url=http.base_url, headers={"connection": "close"}, trust_env=False, timeout=60)
        with closing:
            eventually(lambda: metric(closing, "unmask:http_requests_total", status="499"))
        eventually(lambda: not runtime.engine.load().cache_share)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="other systems wait for their buffers to fill")
def test_a_stream_too_slow_to_fill_the_servers_buffers_is_dropped_too(runtime):
    run = runtime.backend.run
    runtime.backend.run = lambda segments: time.sleep(0.03) or run(segments)
    gate = Gate(runtime, after=1000)
    body = json.dumps(ASK | {"stream": True, "max_tokens": 480, "decoding": "plain"}).encode()
    with in_process(runtime, timeout_s=0.3) as http, connected(http, head(len(body)) + body, receive_buffer=1024):
        eventually(lambda: gate.jobs and not runtime.engine.load().running and gate.jobs[0].started_at)
        assert len(gate.jobs[0].decoder.answer) < 480


@pytest.mark.parametrize("stream", [False, True])
def test_keep_alives_hold_a_client_whose_timeout_is_shorter_than_the_wait(stream, runtime, monkeypatch):
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_S", 0.05)
    monkeypatch.setattr(keep_alive, "_SILENT_S", 0.05)
    with in_process(runtime, timeout_s=0.5) as http:
        wanted, run = chat(sdk(http)).choices[0].message.content, runtime.backend.run
        delays = [1.5]
        runtime.backend.run = lambda segments: time.sleep(delays.pop() if delays else 0) or run(segments)
        reply = chat(sdk(http), stream=stream, timeout=1)
        parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
        assert "".join(part.content or "" for part in parts) == wanted


def test_a_failure_after_keep_alives_cannot_pass_for_an_answer(runtime, monkeypatch):
    monkeypatch.setattr(keep_alive, "_SILENT_S", 0.01)
    runtime.backend.run = lambda _: time.sleep(0.5) or 1 / 0
    with in_process(runtime) as http:
        with pytest.raises(httpx.RemoteProtocolError):
            http.post(CHAT, json=ASK)
        assert metric(http, "unmask:http_requests_total", status="500") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_abandoned_in_the_queue_never_runs(stream, runtime):
    gate, body = Gate(runtime), json.dumps(ASK | {"stream": stream}).encode()
    with in_process(runtime) as http, connected(http, head(len(body)) + body):
        eventually(lambda: runtime.engine.load().running)
        (jobs := gate.jobs).clear()
        for count in range(1, 21):  # an editor, at each keystroke
            with connected(http, head(len(body)) + body):
                eventually(lambda count=count: len(jobs) == count)
        eventually(lambda: all(job.cancelled for job in jobs))
        gate.open()
        eventually(lambda: metric(http, "unmask:http_requests_total", status="499") == 20)
        assert {job.started_at for job in jobs} == {None}


def test_metrics_and_the_log_agree_with_the_replies_and_hold_no_text(runtime, caplog):
    secret = ASK | {"messages": [{"role": "user", "content": "hush " * 20}]}
    with in_process(runtime) as http, caplog.at_level(logging.INFO, "unmask.requests"):
        replies = [http.post(f"{CHAT}?note=hush", json=secret).json() for _ in range(2)]
        streamed = http.post(CHAT, json=secret | {"stream": True})
        refused = http.get("/a%0Astatus=200")
        eventually(lambda: metric(http, "unmask:http_requests_total") == 4)
        usage, passes = replies[1]["usage"], replies[1]["timings"]["forward_passes"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        wanted = {
            "vllm:prompt_tokens_total": 3 * usage["prompt_tokens"],
            "vllm:generation_tokens_total": 60,
            "vllm:prefix_cache_hits_total": 2 * cached,
            "vllm:request_success_total": 3,
            "vllm:time_to_first_token_seconds_count": 3,
            "vllm:request_time_per_output_token_seconds_count": 3,
            "vllm:request_time_per_output_token_seconds_sum": metric(http, "vllm:request_decode_time_seconds_sum") / 19,
            "vllm:inter_token_latency_seconds_count": 3 * passes,
            "vllm:request_generation_tokens_sum": 60,
            "vllm:kv_cache_usage_perc": 0,
            "unmask:forward_passes_total": 3 * passes,
            "unmask:request_tokens_per_pass_sum": 3 * 19 / passes,
        }
        assert {name: metric(http, name, model_name="tiny") for name in wanted} == pytest.approx(wanted)

    lines = [dict(fact.split("=", 1) for fact in line.split(" ")) for line in caplog.messages]
    ids = [*(reply["id"] for reply in replies), *(r.headers["x-request-id"] for r in (streamed, refused))]
    assert [(line["id"], line["status"]) for line in lines] == list(zip(ids, ["200"] * 3 + ["404"], strict=True))
    assert (lines[2]["completion"], lines[2]["cached"], lines[2]["finish"]) == ("20", str(cached), "length")
    assert "hush" not in caplog.text


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_engine_turns_health_red_and_leaves_nobody_waiting(runtime):
    with in_process(runtime) as http:
        runtime.engine.pool.grow = lambda *_: 1 / 0
        assert [http.post(CHAT, json=ASK).status_code for _ in range(2)] == [503, 503]
        assert http.get("/health").status_code == 503


@pytest.mark.skipif(os.name == "nt", reason="there is no SIGTERM to catch")
def test_sigterm_lets_requests_finish_and_tells_those_that_cannot(tmp_path):
    model = tiny.write_model(tmp_path, max_position_embeddings=1 << 17)
    argv = [*UNMASK, "--model", model, "--port", "0", "--threads", "1", "--drain-timeout", "3"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, env=os.environ | {"UNMASK_API_KEY": "k"}) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.match(r"Ready at (\S+)/v1", line)))
            with httpx.Client(base_url=url, headers={"authorization": "Bearer k"}, trust_env=False) as http:
                assert http.get("/metrics", headers={"authorization": ""}).status_code == 401
                body = json.dumps(ASK).encode()
                endless = ASK | {"stream": True, "max_tokens": None}
                with (
                    connected(http, head(len(body))) as begun,
                    http.stream("POST", CHAT, json=endless, timeout=60) as stream,
                ):
                    server.send_signal(signal.SIGTERM)
                    eventually(lambda: refuses_connections(http))
                    begun.sendall(body)
                    assert b'"completion_tokens":20' in heard_until_dropped(begun, b"")
                    assert "The server stopped" in stream.read().decode().split("\n\n")[-2]
            assert server.wait(30) == 0
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def refuses_connections(http):
    try:
        connected(http).close()
    except ConnectionError:
        return True
    return False


@contextlib.contextmanager
def started(model, *options, keys=""):
    """A client of `unmask serve`, and what that said before it was ready."""
    argv = [*UNMASK, "--model", model, "--port", "0", "--threads", "1", "--backend", "native", *options]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, env=os.environ | {"UNMASK_API_KEY": keys}) as server:
        try:
            said = "".join(itertools.takewhile(lambda line: not line.startswith("Playground at"), server.stderr))
            port = re.search(r":(\d+)/v1", server.stderr.readline())[1]
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                yield http, said
        finally:
            server.kill()


def status_with(http, key):
    return http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).status_code


def test_listening_beyond_loopback_makes_a_key(model_folder):
    with started(model_folder, "--host", "0.0.0.0") as (http, said):
        key = re.search(r"API key: (\S{40,})", said)[1]
        assert [status_with(http, key), status_with(http, "other")] == [200, 401]


def test_an_open_server_takes_a_flag_which_never_overrules_a_key(model_folder, command):
    with started(model_folder, "--host", "0.0.0.0", "--no-api-key") as (http, _):
        assert http.get("/v1/models").is_success
    assert "contradicts" in command("serve", "--model", model_folder, "--no-api-key", "--api-key", "k").stderr


def test_a_server_takes_several_keys(model_folder):
    with started(model_folder, "--host", "0.0.0.0", keys="one t,wo\n") as (http, said):
        assert [status_with(http, key) for key in ("one", "t,wo", "one t,wo")] == [200, 200, 401]
        assert "API key" not in said
