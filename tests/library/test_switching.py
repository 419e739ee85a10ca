"""One server and three models, with memory for two."""

import gc
import itertools
import logging
import random
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import ollama
import openai
import pytest

from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.operating import ASK, CHAT, Gate, eventually, in_process, metric
from unmask.backends.native.backend import NativeBackend
from unmask.frontend.runtime import Options
from unmask.library import install, records
from unmask.library.residents import Residents

OPTIONS = Options(backend="native", threads=2)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """a is a folder, b a GGUF file, and c has a drafter."""
    root = tmp_path_factory.mktemp("switching")
    a, b, c = (tiny.write_model(root / name, seed=seed) for seed, name in enumerate("abc"))
    write_gguf(b, root / "b.gguf", kind="F16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNMASK_HOME", str(root / "home"))
        patch.setenv("UNMASK_MEMORY_GB", "0.5")
        install.pull(str(a), OPTIONS)
        install.pull(str(root / "b.gguf"), OPTIONS)
        install.pull(str(c), Options(threads=1, denoiser=tiny.write_denoiser(root, c)))
        yield root


@pytest.fixture
def backends(monkeypatch):
    """Those that are made from now on, while they are in memory."""
    alive, make = weakref.WeakSet(), NativeBackend.__init__
    monkeypatch.setattr(NativeBackend, "__init__", lambda self, *given: alive.add(self) or make(self, *given))
    return alive


@pytest.fixture
def models(library):
    gc.freeze()  # or each unloading would go through all that the tests have imported
    yield Residents(install.open_model("b", OPTIONS), others=None)
    gc.unfreeze()


@pytest.fixture
def http(models):
    with in_process(models) as client:
        yield client
    for resident in models.loaded:
        resident.runtime.close()


def ask(http, model, **more):
    return http.post(CHAT, json=ASK | {"model": model} | more)


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def loaded(models):
    return {resident.card.name for resident in models.loaded}


def hold(models, name):
    return Gate(next(resident.runtime for resident in models.loaded if resident.card.name == name))


def test_the_library_is_listed_with_the_default_first_and_nothing_is_loaded_for_it(http, models):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none")
    assert [model.id for model in client.models.list()] == ["b", "a", "c"]
    assert client.models.retrieve("C").context_length == 512
    assert loaded(models) == {"b"}
    assert [ask(http, name).json()["model"] for name in (None, "gpt-4o", "a:latest")] == ["b", "b", "a"]
    assert metric(http, "vllm:request_success_total", model_name="a") == 1


def test_the_longest_idle_leaves_and_all_share_one_pool(http, models):
    for name in "abc":
        text_of(ask(http, name))
    assert loaded(models) == {"b", "c"}
    text_of(ask(http, "a"))
    assert loaded(models) == {"c", "a"}
    assert len({id(resident.runtime.machine) for resident in models.loaded}) == 1


def test_a_hundred_switches_under_eight_clients(backends, http, models, caplog):
    caplog.set_level(logging.INFO, "unmask.library")
    alone = {name: text_of(ask(http, name)) for name in "abc"}
    assert len(set(alone.values())) == 3

    def switches():
        return sum(message.startswith("Loaded") for message in caplog.messages)

    def client(seed):
        draw = random.Random(seed)
        for count in itertools.count():
            if switches() >= 100:
                return count
            name = draw.choice("abc")
            assert text_of(ask(http, name)) == alone[name]
            assert len(models.loaded) <= 2
        return None

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(client, range(8)))
    assert min(answers) >= 20
    assert len(backends) == 2


def test_the_first_model_is_freed_although_the_server_has_frozen_it(backends, http, models):
    gc.freeze()
    for name in "ac":
        text_of(ask(http, name))
    assert len(backends) == 2


def test_a_running_answer_is_never_cut_and_a_busy_model_starves_nobody(http, models):
    alone = {name: text_of(ask(http, name)) for name in "cba"}
    gates = {name: hold(models, name) for name in "ba"}
    with ThreadPoolExecutor(4) as pool:
        running = {}
        for name, gate in gates.items():
            running[name] = pool.submit(ask, http, name)
            eventually(lambda gate=gate: gate.jobs)
        running["c"] = pool.submit(ask, http, "c")
        eventually(lambda: not models.is_ready("b"))
        latecomer = pool.submit(ask, http, "b")
        assert (loaded(models), running["c"].done()) == ({"a", "b"}, False)
        gates["b"].open()
        assert text_of(running["c"].result()) == alone["c"]
        assert (text_of(latecomer.result()), len(gates["b"].jobs)) == (alone["b"], 1)
        gates["a"].open()
        assert {name: text_of(answer.result()) for name, answer in running.items()} == alone


def test_a_client_that_hangs_up_while_it_waits_unloads_nothing(http, models):
    text_of(ask(http, "a"))
    gates = [hold(models, name) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(ask, http, name) for name in "ab"]
        eventually(lambda: all(gate.jobs for gate in gates))
        with pytest.raises(httpx.ReadTimeout):
            http.post(CHAT, json=ASK | {"model": "c"}, timeout=0.5)
        eventually(lambda: metric(http, "unmask:http_requests_total", status="499"))
        eventually(lambda: models.is_ready("a") and models.is_ready("b"))
        for gate in gates:
            gate.open()
        assert all(text_of(answer.result()) for answer in running)
    assert loaded(models) == {"a", "b"}


def test_a_request_names_no_path_and_starts_no_download(http, library, model_folder):
    assert "run `unmask pull someone/else` on the server" in ask(http, "someone/else").json()["error"]["message"]
    assert "unmask pull HuggingFaceTB/SmolLM3-3B" in ask(http, "smollm3").json()["error"]["message"]
    for name in (str(model_folder), str(library / "a"), "../a", "x; rm -r ~", "a@main"):
        refusal = ask(http, name)
        assert (refusal.status_code, "`unmask pull MODEL`" in refusal.text) == (404, True)


def test_a_missing_file_is_not_fetched_for_a_request(hub, model_copy, open_runtime):
    hub.pull("copy")
    next(hub.cache.glob("*/snapshots/*/config.json")).unlink()
    hub.requests = 0
    with in_process(Residents(open_runtime(), others=None)) as http:
        assert "fetch them with `unmask pull someone/copy`" in ask(http, "someone/copy").text
    assert hub.requests == 0


def test_a_model_that_is_too_large_or_broken_disturbs_no_other(http, models, library):
    folder = shutil.copytree(library / "a", library / "d")
    install.pull(str(folder), OPTIONS)
    try:
        text_of(ask(http, "a"))
        (folder / "model.safetensors").write_bytes(b"cut")
        assert "is truncated" in ask(http, "d").json()["error"]["message"]
        tiny.edit_json(folder / "config.json", intermediate_size=1 << 22)
        refusal = ask(http, "d")
        assert (refusal.status_code, "choose a smaller model" in refusal.text) == (400, True)
        assert loaded(models) == {"a", "b"}
    finally:
        records.path_of("d").unlink()


def test_a_server_is_held_to_a_list(library):
    with in_process(Residents(install.open_model("a", OPTIONS), others={"c"})) as http:
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["a", "c"]
        assert [ask(http, name).status_code for name in "abc"] == [200, 404, 200]


def test_keep_alive_loads_and_unloads(http, models):
    client = ollama.Client(str(http.base_url), trust_env=False)
    assert client.generate("c").done_reason == "load"
    assert {model.model for model in client.ps().models} == {"b", "c"}
    assert client.chat("c", keep_alive=0).done_reason == "unload"
    assert loaded(models) == {"b"}
    client.generate("b", "Hi", options={"num_predict": 2}, keep_alive="50ms")
    eventually(lambda: not models.loaded)
    assert (http.get("/health").status_code, ask(http, None).json()["model"]) == (200, "b")
