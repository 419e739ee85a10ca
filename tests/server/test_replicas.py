"""Two real replicas on a private Ray."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import unmask
from tests.support import tiny
from tests.support.operating import ASK, CHAT, connected, eventually, head, metric, samples
from tests.support.servers import UNMASK, serving
from unmask.server.replicas import cluster

pytest.importorskip("ray.serve")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds Ray's processes by their titles")
ENDLESS = ASK | {"max_tokens": None, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("replicated"), max_position_embeddings=1 << 17)


@pytest.fixture(scope="module")
def server(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        options = ("--replicas", "2", "--threads", "1", "--backend", "native", "--api-key", "k")
        with serving(*UNMASK, "--model", str(folder), *options) as started:
            started.client.headers["authorization"] = "Bearer k"
            yield started
            processes = started.process.children(recursive=True)
    eventually(lambda: not any(map(is_alive, processes)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def replicas(parent):
    return [p for p in parent.children(recursive=True) if is_alive(p) and "ServeReplica" in " ".join(p.cmdline())]


def by_engine(http, name):
    return {sample.labels["engine"]: sample.value for sample in samples(http, name)}


def test_the_routes_are_the_same(server, folder):
    http = server.client
    with unmask.load(folder, backend="native", threads=1) as model:
        wanted = model.chat(**ASK).text
    assert http.post(CHAT, json=ASK).json()["choices"][0]["message"]["content"] == wanted
    *events, done, _ = http.post(CHAT, json=ASK | {"stream": True}).text.split("\n\n")
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events if event != ":"]
    assert ("".join(delta.get("content", "") for delta in deltas), done) == (wanted, "data: [DONE]")
    assert [http.get(path).status_code for path in ("/", "/health", "/v1/models", "/nothing")] == [200, 200, 200, 404]
    assert http.post(CHAT, json=ASK | {"top_p": 2}).json()["error"]["param"] == "top_p"
    assert http.post(CHAT, json=ASK, headers={"authorization": "Bearer other"}).status_code == 401
    assert metric(http, "vllm:request_generation_tokens_sum") == 40


@pytest.mark.parametrize(
    ("nodes", "count", "threads", "wanted"),
    [
        ([{"CPU": 8}], 1, 1, (1, 0, 1)),
        ([{"CPU": 8}], 4, None, (2, 0, 1 / 4)),
        ([{"CPU": 8}, {"CPU": 8}], 2, None, (8, 0, 1)),
        ([{"CPU": 8, "GPU": 2}, {"CPU": 64}], 2, None, (4, 1, 1 / 2)),
    ],
)
def test_replicas_on_one_machine_share_its_memory(nodes, count, threads, wanted, monkeypatch):
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": node} for node in nodes])
    assert cluster.share(count, threads, use_gpus=True) == wanted


def test_a_replica_is_not_told_the_key():
    from unmask.server.replicas.deployment import carried

    scope = defaultdict(str, headers=[(b"authorization", b"Bearer k"), (b"x-api-key", b"k"), (b"accept", b"*/*")])
    assert carried(scope)["headers"] == [(b"accept", b"*/*")]


def test_a_stored_response_is_found_on_its_replica(server):
    http = server.client
    for topic in range(8):
        first = http.post("/v1/responses", json={"input": f"{topic}?", "max_output_tokens": 2}).json()
        for link in (
            {"previous_response_id": first["id"], "input": "And?"},
            {"input": [{"id": first["output"][0]["id"]}]},
        ):
            assert http.post("/v1/responses", json=link | {"max_output_tokens": 2}).status_code == 200
        assert http.get(f"/v1/responses/{first['id']}").json() == first


def test_ray_stays_on_loopback(server):
    ends = [(c.laddr, c.raddr) for p in server.process.children(recursive=True) for c in p.net_connections()]
    assert {end.ip.removeprefix("::ffff:") for pair in ends for end in pair if end} == {"127.0.0.1"}


def test_a_conversation_returns_to_its_replica_and_others_spread(server):
    http = server.client
    before = by_engine(http, "vllm:prompt_tokens_total")
    for topic in range(24):
        opening = [{"role": "user", "content": f"{topic} " * 40}]
        first = http.post(CHAT, json=ASK | {"messages": opening, "max_tokens": 1}).json()["usage"]
        longer = [*opening, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        second = http.post(CHAT, json=ASK | {"messages": longer, "max_tokens": 1}).json()["usage"]
        assert second["prompt_tokens_details"]["cached_tokens"] >= first["prompt_tokens"] - 1
    assert [count > before[name] for name, count in by_engine(http, "vllm:prompt_tokens_total").items()] == [True] * 2


def test_a_hang_up_reaches_the_replica(server):
    http = server.client
    with http.stream("POST", CHAT, json=ENDLESS) as response:
        lines = response.iter_lines()
        next(lines)
        assert metric(http, "vllm:num_requests_running") == 1
    eventually(lambda: not metric(http, "vllm:kv_cache_usage_perc"), seconds=15)

    body = json.dumps(ENDLESS | {"stream": False}).encode()
    with connected(http, head(len(body)) + body):
        eventually(lambda: metric(http, "vllm:num_requests_running"))
    eventually(lambda: not metric(http, "vllm:kv_cache_usage_perc"), seconds=15)


def test_a_killed_replica_is_replaced_and_new_requests_are_served_meanwhile(server):
    http = server.client

    def status(seed):
        return http.post("/v1/completions", json={"prompt": tiny.tokens(9, seed), "max_tokens": 2}).status_code

    with http.stream("POST", CHAT, json=ENDLESS) as response:
        lines = response.iter_lines()
        next(lines)
        victim = max(replicas(server.process), key=lambda process: process.cpu_percent(0.5))
        victim.kill()
        with ThreadPoolExecutor(4) as threads:
            assert set(threads.map(status, range(20))) == {200}
        assert "The replica stopped" in [line for line in lines if line][-1]
    eventually(lambda: len(by_engine(http, "vllm:prompt_tokens_total")) == 2, seconds=120)
    assert len(replicas(server.process)) == 2
    assert set(map(status, range(20, 44))) == {200}
    assert all(by_engine(http, "vllm:prompt_tokens_total").values())


HEAD = """
import sys
from unmask.server.replicas import cluster
with cluster.joined(min_cpus=2):
    import json, os, ray
    names = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN")
    address = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    print(json.dumps({name: os.environ[name] for name in names} | address), flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(not os.environ.get("UNMASK_SLOW"), reason="it takes a minute; set UNMASK_SLOW=1")
def test_it_joins_a_running_cluster_and_leaves_it_running(folder, command, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with subprocess.Popen([sys.executable, "-c", HEAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ray:
        for name, value in json.loads(ray.stdout.readline()).items():
            monkeypatch.setenv(name, value)
        with serving(*UNMASK, "--model", str(folder), "--replicas", "2", "--backend", "native") as joined:
            assert joined.client.post(CHAT, json=ASK).is_success
            assert (len(replicas(psutil.Process(ray.pid))), replicas(joined.process)) == (2, [])
        eventually(lambda: not replicas(psutil.Process(ray.pid)))
        for options, said in (
            (("--model", folder, "--threads", 1024), "unmask: Ray has no room"),
            (("--model", tmp_path), f"unmask: {tmp_path}"),
        ):
            refused = command("serve", "--port", 0, "--replicas", 1, *options)
            assert refused.stderr.splitlines()[-1].startswith(said)
