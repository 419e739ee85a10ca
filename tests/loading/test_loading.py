"""Where models come from, and what is said when something about them is wrong."""

import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

import unmask
from tests.support import tiny
from unmask import system
from unmask.decoding.speculative.denoiser import DenoiserDrafter
from unmask.families import SMALL_FILES
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import trained_folder
from unmask.storage import replacing


def assert_one_sentence(done, *words):
    assert done.returncode == 1
    assert len(done.stderr.strip().splitlines()) == 1, done.stderr
    assert all(word in done.stderr for word in words), done.stderr


def test_run_prints_the_answer_and_says_how_it_decodes(command, model_folder, denoiser_folder):
    arguments = ("run", "Hi", "--model", model_folder, "--seed", 1, "--max-tokens", 9, "--backend", "native")
    bare, drafted = command(*arguments), command(*arguments, "--denoiser", denoiser_folder)
    with unmask.load(model_folder, backend="native") as model:
        assert bare.stdout.splitlines() == (model.chat("Hi", seed=1, max_tokens=9).text + "\n").splitlines()
    assert drafted.stdout == bare.stdout
    assert "(verified), guessing from the text so far" in bare.stderr
    assert f"unmask train {model_folder}" in bare.stderr
    assert "(verified), with the denoiser" in drafted.stderr


def test_serving_on_a_cpu_never_imports_torch(model_folder, denoiser_folder):
    script = (
        "import sys, unmask, unmask.cli, unmask.server.http.listen\n"
        f"unmask.load({str(model_folder)!r}, device='cpu', denoiser={str(denoiser_folder)!r})"
        ".chat('Hi', max_tokens=9)\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.fixture
def hub(tmp_path):
    """A hub that has no models, and an empty cache. Yields its settings and the requests that it got."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(404)

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "hub")}, requests
        server.shutdown()


def test_a_cached_model_needs_no_network(command, hub, model_folder, tmp_path):
    repository, commit = tmp_path / "hub/models--someone--tiny", "a" * 40
    shutil.copytree(model_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    run = ("run", "Hi", "--model", "someone/tiny", "--max-tokens", 3)
    assert command(*run, env=hub[0]).returncode == 0  # though the hub cannot say whether a file is missing

    hub[1].clear()
    for name in SMALL_FILES:
        (mark := repository / ".no_exist" / commit / name).parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    assert (command(*run, env=hub[0]).returncode, hub[1]) == (0, [])


def test_an_unknown_or_unreachable_model(command, hub):
    assert_one_sentence(command("run", "Hi", "--model", "someone/nothing", env=hub[0]), "someone/nothing", "not found")
    assert_one_sentence(command("run", "Hi", "--model", "./no/such/folder", env=hub[0]), "neither a folder")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env = hub[0] | {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        assert_one_sentence(command("run", "Hi", "--model", "someone/tiny", env=env), "Cannot reach the hub")


def test_a_port_in_use(command, model_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_sentence(command("serve", "--model", model_folder, "--port", port), f"port {port}", "--port")


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_full_disk_leaves_no_half_written_cache(command, model_folder, tmp_path):
    import resource

    arguments, env = ("run", "Hi", "--model", model_folder, "--max-tokens", 3), {"UNMASK_HOME": str(tmp_path)}
    done = command(*arguments, env=env, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert_one_sentence(done, "no room on the disk", "UNMASK_HOME")
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"] == []
    assert command(*arguments, env=env).returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs pipes and links")
def test_writing_a_file_harms_nothing_else(tmp_path):
    for name in ("out.0123abcd.partial", "film.20240101.partial"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / "link").symlink_to("out")
    with replacing(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "out").read_bytes() == b"new"

    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path):
        with pytest.raises(unmask.UnmaskError, match="not an ordinary file"), replacing(path):
            pass
    assert {path.name for path in tmp_path.iterdir()} == {"film.20240101.partial", "link", "out", "pipe"}


def rewrite_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def test_packed_weights_are_reused_until_they_are_stale_or_damaged(model_copy, tmp_path, monkeypatch):
    def answer():
        with unmask.load(model_copy, backend="native") as model:
            return model.complete([9], max_tokens=20, temperature=0, ignore_eos=True).token_ids

    monkeypatch.setenv("UNMASK_HOME", str(tmp_path / "home"))
    first = answer()
    [packed] = (tmp_path / "home/packed").glob("*.safetensors")
    written = packed.stat().st_mtime_ns
    assert (answer(), packed.stat().st_mtime_ns) == (first, written)
    packed.write_bytes(packed.read_bytes()[:-100])
    assert answer() == first
    rewrite_tensors(model_copy, lambda tensors: tensors["lm_head.weight"][first[0]].fill(0))
    assert answer()[0] != first[0]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "unsupported architecture, GPT2LMHeadModel"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"bits": 4}}, "pre-quantised"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "linear"}}, "has no factor"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected tensor, model.layers.1"),
        ({"intermediate_size": 99}, r"gate_proj.weight has the shape \(100, 72\), not \(99, 72\)"),
    ],
)
def test_a_config_that_cannot_be_honoured(changes, complaint, model_copy):
    tiny.edit_json(model_copy / "config.json", **changes)
    with pytest.raises(unmask.UnmaskError, match=complaint):
        unmask.load(model_copy)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.9])
def test_a_truncated_file_is_named(name, kept, model_copy):
    content = (model_copy / name).read_bytes()
    (model_copy / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(unmask.UnmaskError, match=f"{name} .*again"):
        unmask.load(model_copy)


def test_pickled_or_integer_weights_are_refused(model_copy):
    rewrite_tensors(model_copy, lambda tensors: tensors.update({"model.norm.weight": np.ones(72, np.int8)}))
    with pytest.raises(unmask.UnmaskError, match="holds I8"):
        unmask.load(model_copy)
    (model_copy / "model.safetensors").rename(model_copy / "pytorch_model.bin")
    with pytest.raises(unmask.UnmaskError, match="pickled"):
        unmask.load(model_copy)


def test_a_shard_index_cannot_point_outside_its_folder(model_copy):
    (model_copy / "model.safetensors").unlink()
    (model_copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(unmask.UnmaskError, match="beside it"):
        unmask.load(model_copy)


def test_files_saved_on_windows_load_the_same(model_folder, model_copy):
    (model_copy / "chat_template.jinja").write_text(tiny.TEMPLATE)
    for path in [*model_copy.glob("*.json"), model_copy / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    clean, saved = (
        unmask.load(folder).chat("Hi", seed=0, max_tokens=9).token_ids for folder in (model_folder, model_copy)
    )
    assert saved == clean


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"decoding": "diffusion"}, "not a diffusion checkpoint"),
        ({"context": 513}, "context of 512"),
        ({"threads": 0}, "threads"),
        ({"treads": 2}, "treads is invalid: there is no such setting"),
        ({"backend": "torch", "weights": "int8"}, "has no int8"),
        ({"backend": "native", "device": "cuda"}, "only on the CPU"),
        ({"device": "abacus"}, "cannot use the device abacus"),
    ],
)
def test_options_that_cannot_be_honoured(options, complaint, model_folder):
    with pytest.raises(unmask.UnmaskError, match=complaint):
        unmask.load(model_folder, **options)


def test_a_denoiser_fits_its_weights_however_they_are_stored(denoiser_folder, tmp_path, open_runtime, monkeypatch):
    monkeypatch.setenv("UNMASK_HOME", str(tmp_path / "home"))
    sharded, other = tiny.write_model(tmp_path / "a", shard_size="60KB"), tiny.write_model(tmp_path / "b", seed=1)
    shutil.copytree(denoiser_folder, trained_folder(Checkpoint(sharded).fingerprint))
    assert isinstance(open_runtime(sharded).engine.drafter, DenoiserDrafter)
    assert not isinstance(open_runtime(other).engine.drafter, DenoiserDrafter)
    with pytest.raises(unmask.UnmaskError, match="made for another model, tiny"):
        unmask.load(other, denoiser=denoiser_folder)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (b'"version":"1"', b'"version":"9"', "upgrade"),
        (b"unmask-denoiser", b"something-else!", "not a denoiser"),
        (b"gist.weight", b"list.weight", "damaged"),
        (b"[0, 1]", b"[0, 7]", "damaged"),
        (b"data_offsets", b"", "truncated"),
    ],
)
def test_a_damaged_denoiser(old, new, complaint, model_folder, denoiser_folder, tmp_path):
    (tmp_path / "d.safetensors").write_bytes((denoiser_folder / "denoiser.safetensors").read_bytes().replace(old, new))
    with pytest.raises(unmask.UnmaskError, match=complaint):
        unmask.load(model_folder, denoiser=tmp_path / "d.safetensors")


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
            },
            2,
        ),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": str(n // 2) for n in range(16)}, 4),
    ],
)
def test_default_threads_respect_affinity_and_cgroups(files, threads, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(4, 12)), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert system.default_threads(tmp_path) == threads
