"""The native backend's weights: their types, which one fits, and the cache that they are packed into."""

import dataclasses
import functools
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from tests.support import golden, tiny
from unmask import _core, system
from unmask.backends.choose import admit
from unmask.backends.interface import LogitsRequest, Segment, block_rows, causal_rows
from unmask.backends.memory import Footprint
from unmask.backends.native import packed_cache, packed_model, tuning
from unmask.errors import UnmaskError
from unmask.families.architecture import LayerSpec
from unmask.loading.checkpoint import Checkpoint

GB = 2**30
# Packs a model, saying "writing" and waiting for a line once the first tensor is in the file.
PACKER = """
import sys
from unmask import _core
from unmask.backends.native import packed_model
from unmask.loading.checkpoint import Checkpoint

def pausing(*arguments, pack=packed_model._pack):
    tensors = pack(*arguments)
    yield next(tensors)
    print("writing", flush=True)
    sys.stdin.readline()
    yield from tensors

packed_model._pack = pausing
checkpoint = Checkpoint(sys.argv[1])
print("started", flush=True)
print(len(packed_model.packed_model(checkpoint, _core.Machine("portable", 1), "int4")), "tensors")
"""


def logprobs(backend, rows, beside=(), asked=None):
    logits_requests = [LogitsRequest(row) for row in asked or range(len(rows))]
    own = Segment([0, 1], rows, logits_requests, top=backend.architecture.vocabulary, adapted=True)
    samples = backend.run([*beside, own])[-1].samples
    return np.array([[logprob for _, logprob in sorted(sample.top)] for sample in samples])


def divergence(wanted, got):
    return (np.exp(wanted) * (wanted - got)).sum(axis=-1).mean()


@pytest.fixture(params=["llada2-moe", "nemotron-diffusion"])
def unusual_model(request, tmp_path):
    if request.param == "llada2-moe":
        return golden.copy(request.param, tmp_path, "LLaDA2.0-tiny")
    golden.add_adapter(folder := golden.copy(request.param, tmp_path))
    return folder


def test_quantised_experts_and_adapters_stay_near_float32(unusual_model, open_runtime):
    rows = block_rows(tiny.tokens(60), 0)
    exact, int8, int4, other_text = (
        logprobs(open_runtime(unusual_model, weights=weights).backend, own)
        for weights, own in (("float32", rows), ("int8", rows), ("int4", rows), ("float32", rows[::-1]))
    )
    assert divergence(exact, int8) < divergence(exact, other_text) / 100
    assert divergence(exact, int8) < divergence(exact, int4) < divergence(exact, other_text) / 10


@pytest.mark.parametrize(("mlp", "expected"), [(128, "int4"), (1024, "int8")])
def test_int4_keeps_eight_bits_for_attentions_inputs_where_they_are_few(mlp, expected, tmp_path):
    whole_tiles = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 288}
    checkpoint = Checkpoint(tiny.write_model(tmp_path, intermediate_size=mlp, **whole_tiles))
    packed = packed_model.packed_model(checkpoint, _core.Machine("portable", 1), "int4")
    assert packed["layers.0.qkv.tiles"].shape[2] == _core.GROUP_BYTES[expected]
    assert packed["layers.0.down.tiles"].shape[2] == _core.GROUP_BYTES["int4"]
    tiles = sum(tensor.nbytes for name, tensor in packed.items() if name.endswith(".tiles"))
    assert packed_model.packed_bytes(checkpoint.architecture, "int4") == tiles


@pytest.mark.parametrize("weights", ["int4", "int8", "float32"])
def test_bits_depend_on_neither_neighbours_nor_threads_nor_other_reads(weights, unusual_model, open_runtime):
    rows, crowd = (
        block_rows(tiny.tokens(40), 0),
        Segment(range(2, 12), block_rows(tiny.tokens(300, 1), 0), [LogitsRequest(5)]),
    )
    alone = logprobs(open_runtime(unusual_model, weights=weights, threads=1).backend, rows)
    together = logprobs(open_runtime(unusual_model, weights=weights, threads=3).backend, rows, [crowd], [31, 2])
    assert np.array_equal(alone[[31, 2]], together)


def test_a_new_scale_for_an_adapter_is_packed_again(tmp_path, open_runtime):
    golden.add_adapter(folder := golden.copy("nemotron-diffusion", tmp_path))
    rows = block_rows(tiny.tokens(5), 0)
    before = logprobs(open_runtime(folder).backend, rows)
    tiny.edit_json(next(folder.glob("*/adapter_config.json")), lora_alpha=1)
    assert not np.array_equal(logprobs(open_runtime(folder).backend, rows), before)


def test_a_quantised_dflash_denoiser_drafts_as_the_reference_does(open_runtime):
    forward, folder = golden.expected("dflash")["forward"], golden.FOLDER / "dflash"
    context, pages = forward["context_ids"], [2, 0, 1]
    wanted = golden.logits("dflash")["logits"][1:]
    for weights, tolerance in (("float32", 1e-4), ("int8", 0.06), ("int4", 0.4)):
        runtime = open_runtime(folder / "target", denoiser=folder / "draft", weights=weights)
        denoiser = runtime.engine.drafter.denoiser
        segment = Segment(pages, causal_rows(context, 0), [], hidden_layers=denoiser.hidden_layers)
        hidden_state = denoiser.observe(pages, 0, runtime.backend.run([segment])[0].states, [])
        got = denoiser.denoise(pages, len(context), hidden_state, forward["input_ids"][:1], 0)
        assert (got - wanted).std() < tolerance * wanted.std()


@pytest.mark.parametrize(
    ("memory", "options", "complaint"),
    [
        (8, ("auto", "cpu", None), None),
        (16, ("native", None, "int8"), None),
        (8, ("native", None, "int8"), r"needs 8\.3 GB with int8 weights, and this machine has 8\.0 GB; use int4"),
        (4, ("auto", "cpu", None), r"needs 5\.1 GB with int4 weights.*choose a smaller model"),
        (24, ("torch", "cpu", None), r"float32 weights.*use bfloat16"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_from_its_config(memory, options, complaint, model_folder, monkeypatch):
    sizes = {"hidden": 4096, "specs": (LayerSpec(mlp=12288),) * 32, "heads": 32, "kv_heads": 32, "head_dim": 128}
    llada = dataclasses.replace(Checkpoint(model_folder).architecture, vocabulary=126464, **sizes)
    monkeypatch.setattr(system, "memory_bytes", lambda: memory * GB)
    if complaint:
        with pytest.raises(UnmaskError, match=complaint):
            admit(llada, *options)
    else:
        admit(llada, *options)


def test_int4_is_picked_only_if_int8_would_not_fit_and_says_so(open_runtime, monkeypatch):
    assert "int8, " in open_runtime().describe()[0]
    sizes = {"int8": 7.5 * GB, "int4": 4.5 * GB}
    monkeypatch.setattr("unmask.backends.memory.packed_bytes", lambda _, weights: int(sizes[weights]))
    monkeypatch.setattr(system, "memory_bytes", lambda: 8 * GB)
    assert "int4, 2 threads), as int8 would not fit well in 8.0 GB" in open_runtime().describe()[0]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_dflash_denoiser_needs_memory_too(backend, open_runtime, monkeypatch):
    target, draft = (golden.FOLDER / "dflash" / name for name in ("target", "draft"))
    alone = Footprint.of(Checkpoint(target).architecture, "float32", backend == "native", None)
    monkeypatch.setattr(system, "memory_bytes", alone.needs)
    assert 0 < open_runtime(target, backend=backend, weights="float32").context <= 512
    with pytest.raises(UnmaskError, match="float32 weights and its denoiser"):
        open_runtime(target, backend=backend, weights="float32", denoiser=draft)


@pytest.mark.parametrize("killed", [False, True])
def test_a_second_packer_waits_for_the_first_and_takes_over_if_it_is_killed(killed, model_folder, tmp_path):
    def start():
        command, env = [sys.executable, "-c", PACKER, model_folder], os.environ | {"UNMASK_HOME": str(tmp_path)}
        packer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        assert packer.stdout.readline() == "started\n"
        return packer

    first = start()
    assert first.stdout.readline() == "writing\n"
    second = start()
    if killed:
        first.kill()
    said = [packer.communicate("\n", timeout=120)[0] for packer in (first, second)]
    assert said == (["", "writing\n23 tensors\n"] if killed else ["23 tensors\n"] * 2)
    assert [path.suffix for path in (tmp_path / "packed").iterdir() if path.stat().st_size] == [".safetensors"]


@pytest.fixture
def pack(tmp_path, model_folder, monkeypatch):
    """Packs the tiny model with a shard for each part."""
    monkeypatch.setenv("UNMASK_HOME", str(tmp_path))
    monkeypatch.setattr(packed_cache, "SHARD_BYTES", 1)

    def contents():
        packed = packed_model.packed_model(Checkpoint(model_folder), _core.Machine("portable", 1), "int8")
        return {name: tensor.tobytes() for name, tensor in packed.items() if not name.startswith("probe")}

    return contents


def shard_times(home):
    return {path: path.stat().st_mtime_ns for path in home.glob("packed/*.safetensors")}


def test_packing_carries_on_after_an_interruption_and_ends_the_same(pack, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(packed_model, "_pack_head", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            pack()
    kept = shard_times(tmp_path)
    resumed = pack()
    assert len(kept) == 2
    assert kept.items() < shard_times(tmp_path).items()
    monkeypatch.setattr(packed_cache, "SHARD_BYTES", 1 << 30)
    assert pack() == resumed


@pytest.mark.parametrize("seed", range(30))
def test_a_flipped_bit_anywhere_changes_no_weight(seed, pack, tmp_path):
    wanted = pack()
    draw = random.Random(seed)
    before = shard_times(tmp_path)
    path = draw.choice(sorted(before))
    content = bytearray(path.read_bytes())
    header = len(content[: 8 + int.from_bytes(content[:8], "little")].rstrip())
    content[draw.randrange(header if seed % 2 else len(content))] ^= 1 << draw.randrange(8)
    path.write_bytes(content)
    assert pack() == wanted
    del before[path]
    assert before.items() < shard_times(tmp_path).items()


def test_an_explicit_context_may_take_the_memory_that_the_weights_leave(model_copy, open_runtime, monkeypatch):
    tiny.edit_json(model_copy / "config.json", max_position_embeddings=1 << 21)
    footprint = Footprint.of(Checkpoint(model_copy).architecture, "int8", True, None)
    monkeypatch.setattr(system, "memory_bytes", lambda: footprint.fixed + 1_000_100 * footprint.per_token)
    assert open_runtime(model_copy).context < 600_000
    assert open_runtime(model_copy, context=1_000_000).context == 1_000_000
    with pytest.raises(UnmaskError, match="Memory allows a context of only"):
        open_runtime(model_copy, context=1_001_000)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_timing_the_rows_prices_them_and_changes_no_bit(weights, open_runtime, monkeypatch):
    rows = causal_rows(tiny.tokens(6), 0)
    untimed = open_runtime(weights=weights).backend
    monkeypatch.setattr(tuning, "MIN_TIMED_BYTES", 0)
    monkeypatch.setattr(tuning, "_SAMPLE_BYTES", 1)
    timed = open_runtime(weights=weights).backend
    assert len(timed.machine.schedules(weights)) == 32
    assert (len(untimed.cost.timed), len(timed.cost.timed)) == (0, 32)
    assert all(timed.cost(count, 0) < timed.cost(count + 1, 0) for count in range(1, 64))
    assert np.array_equal(logprobs(timed, rows), logprobs(untimed, rows))


@pytest.mark.parametrize("unlucky", range(10))
def test_one_slow_timing_leaves_a_few_rows_cheap(unlucky):
    times = [100, 102, 106, 115, 150, 170, 220, 290, 430, 570]
    times[unlucky] *= 2
    costs = tuning.relative_costs(times)
    assert costs == sorted(costs)
    assert costs[0] == 1
    assert costs[3] < 1.2


@pytest.mark.skipif(sys.platform != "linux", reason="reads the address space from /proc")
@pytest.mark.parametrize(("megabytes", "fits"), [(800, False), (3000, True)])
def test_a_limit_on_address_space_is_the_memory_that_there_is(megabytes, fits, model_copy, command):
    import resource

    tiny.edit_json(model_copy / "config.json", max_position_embeddings=1 << 24)
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (megabytes << 20,) * 2)
    done = command("run", "Hi", "--model", model_copy, "--max-tokens", 3, "--threads", 2, preexec_fn=limit)
    assert (done.returncode == 0, "under its `ulimit -v`" in done.stderr) == (fits, not fits)
    assert "Traceback" not in done.stderr
