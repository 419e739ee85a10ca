"""The compiled step against its eager twin, the native core and the goldens. One checkpoint meets the real compiler."""

import contextlib
import random
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch._dynamo.utils import counters

import unmask
from tests.backends.test_backends import logprobs, reading
from tests.backends.test_transformers_backends import gemma, gemma_files  # noqa: F401
from tests.decoding import test_diffusion_goldens as goldens
from tests.support import golden, layered, replaying, tiny
from unmask import _core, system
from unmask.backends.beams import WIDTH
from unmask.backends.cost import PassCost
from unmask.backends.interface import PAGE, LogitsRequest, Sampling, Segment, block_rows, causal_rows, tree_rows
from unmask.backends.torch.backend import TorchBackend
from unmask.backends.torch.compiled import backend as compiled_backend
from unmask.backends.torch.compiled import graphs
from unmask.decoding.speculative import choose as choose_drafter
from unmask.errors import RequestError, UnavailableError, UnmaskError
from unmask.model import Model

TORCH = {"backend": "torch", "weights": "float32", "threads": 1}
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
WARM = GREEDY | {"temperature": 0.9, "seed": 3}
HELD = [
    GREEDY,
    WARM | {"top_p": 0.8, "top_k": 30, "min_p": 0.01},
    WARM | {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "logit_bias": {"70": 3}},
    {"temperature": 0.9, "seed": 3, "max_tokens": 24, "structured_outputs": {"regex": r"([a-z]{3}, and ){4}"}},
]
# Whole canvases, blocks with experts, and a model that drafts for itself. A named compiler gets them all.
GOLDENS = goldens.FAMILIES if replaying.COMPILER else [goldens.FAMILIES[index] for index in (0, 4, 8)]


@pytest.fixture
def open_compiled(open_runtime, monkeypatch, model_folder):
    def open_one(source=model_folder, buckets=(16, 64), **options):
        replaying.install(monkeypatch, buckets)
        runtime = open_runtime(source, **TORCH | {"compile": True} | options)
        assert runtime.backend.is_compiled
        return runtime

    return open_one


def answers(runtime, prompts, settings=HELD):
    """All at once."""
    streams = [Model(runtime).stream(prompt, **own) for prompt in prompts for own in settings]
    return [stream.reply().token_ids for stream in streams]


def is_grouping(event):
    """The CPU's grouped product reads the groups' sizes for itself. A GPU's kernel has them where they are."""
    return event and (event.name == "aten::_grouped_mm" or is_grouping(event.cpu_parent))


@contextlib.contextmanager
def counting_reads():
    """Every way in which the host could learn what the device holds."""
    reads, real = Counter(), {name: getattr(torch.Tensor, name) for name in ("cpu", "tolist")}

    def counted(name):
        return lambda tensor: reads.update([name]) or real[name](tensor)

    with (
        mock.patch.multiple(torch.Tensor, **{name: counted(name) for name in real}),
        torch.profiler.profile() as profile,
    ):
        yield reads
    names = ("aten::_local_scalar_dense", "aten::nonzero", "aten::bincount")
    reads.update(event.name for event in profile.events() if event.name in names and not is_grouping(event))


def test_the_real_compiler_makes_whole_graphs_once_and_the_native_tokens(open_runtime, monkeypatch, capsys):
    monkeypatch.setitem(compiled_backend.BUCKETS, "cpu", (16,))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    counters.clear()
    runtime = open_runtime(**TORCH, compile=True)
    assert "compiled" in runtime.describe()[0]
    assert "graph 4 of 4" in capsys.readouterr().err
    assert list((system.home() / "compiled").rglob("*.so"))
    graphs_made = counters["stats"]["unique_graphs"]
    assert graphs_made == 4  # the way in, the two like layers, the head, and drawing

    prompts = [tiny.tokens(5), tiny.tokens(70, seed=1)]  # the second fits no bucket
    wanted = answers(open_runtime(weights="float32"), prompts)
    assert answers(runtime, prompts) == wanted
    assert [answers(runtime, prompts[:1], [own])[0] for own in HELD] == wanted[: len(HELD)]
    assert counters["stats"]["unique_graphs"] == graphs_made
    assert not counters["graph_break"]


def test_the_core_has_the_same_pages():
    assert PAGE == _core.PAGE == torch.iinfo(torch.int32).bits


def random_pass(luck):
    """Sequences on shuffled pages. Each has a text, and then rows of one kind."""
    pages = luck.sample(range(12), 12)
    texts, steps = [], []
    for index in range(luck.randint(1, 3)):
        own, start = pages[4 * index : 4 * index + 4], luck.choice([0, 1, 31, 32, 33, luck.randint(0, 64)])
        tokens = tiny.tokens(luck.choice([1, 5, 21, 63]), luck.getrandbits(16))
        parents = [luck.choice([node - 1, luck.randrange(node)]) if node else -1 for node in range(len(tokens))]
        rows = luck.choice([causal_rows(tokens, start), block_rows(tokens, start), tree_rows(tokens, parents, start)])
        texts += [Segment(own, causal_rows(tiny.tokens(start, index), 0), [])] * bool(start)
        steps.append(reading(rows, own))
    return texts, steps


@pytest.mark.parametrize("family", ["llama", "gemma 4, small", "gemma 4, experts", "qwen 3, experts"])
def test_any_mix_of_causal_block_and_tree_rows_reads_as_it_does_eagerly(family, open_compiled, open_runtime, tmp_path):
    if family == "llama":
        tiny.write_model(tmp_path, attention_bias=True, mlp_bias=True)
    else:
        layered.write_family(tmp_path, family, **{"sliding_window": 5} if "small" in family else {})
    compiled, eager = open_compiled(tmp_path, (16, 64, 256)).backend, open_runtime(tmp_path, **TORCH).backend
    for seed in range(6):
        texts, steps = random_pass(random.Random(seed))
        for segments in filter(None, (texts, steps)):
            assert compiled.stack.load(segments)
            ours, theirs = compiled.run(segments), eager.run(segments)
        for got, wanted in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(logprobs(got), logprobs(wanted), atol=1e-3)


@pytest.mark.parametrize(("family", "variant", "request_for"), GOLDENS)
def test_the_diffusion_goldens(family, variant, request_for, open_compiled):
    def opened(source, **options):
        return open_compiled(source, (128,) if replaying.COMPILER else (16, 64, 128), context=256, **options)

    goldens.test_the_references_tokens_alone_and_beside_a_longer_request(family, variant, request_for, "torch", opened)


def test_projections_are_fused_and_held_once(open_compiled, open_runtime):
    def products(backend):
        with torch.profiler.profile() as profile:
            backend.run([Segment([0], causal_rows([5], 0), [])])
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())

    backend = open_compiled().backend
    assert (products(backend), products(open_runtime(**TORCH).backend)) == (2 * 4, 2 * 7)
    assert len({backend.tensors[f"layers.1.{part}.weight"].untyped_storage().data_ptr() for part in "qkv"}) == 1


def test_a_step_reads_from_the_device_once(open_compiled, open_runtime):
    """With experts, a grammar, penalties, filters, a ranking and hidden states."""
    folder = golden.FOLDER / "llada2-moe"
    backend = open_compiled(folder, variant="2.0", context=256).backend
    allowed = np.arange(backend.architecture.vocabulary) % 3 == 0
    wanted = [LogitsRequest(row, row, bias={3: 1.0}, allowed=allowed, repeated=[6]) for row in range(8)]
    sampling = Sampling(0.7, top_p=0.9, repetition_penalty=1.2)
    segments = [Segment([page], block_rows(range(8), 0), wanted, sampling, 4, (0, 1)) for page in range(2)]
    with counting_reads() as reads:
        outputs = backend.run(segments)
        backend.keep([0], [0, 2], 0)
    assert reads == {"cpu": 1}
    assert all(allowed[sample.token] for output in outputs for sample in output.samples)

    eager = open_runtime(folder, variant="2.0", **TORCH).backend
    with counting_reads() as reads:
        twins = eager.run(segments)
    assert reads.total() > 1  # it asks which experts were chosen
    np.testing.assert_allclose(outputs[1].states, twins[1].states, atol=1e-4)


def test_a_beam_is_the_eager_models_and_waits_once(open_compiled, open_runtime, model_folder):
    backend = open_compiled(draft_model=model_folder).engine.drafter.model.backend
    eager = open_runtime(**TORCH).backend
    texts = [tiny.tokens(length, length) for length in (30, 3, 17, 9, 40)]
    segments = [Segment([2 * index, 2 * index + 1], causal_rows(text, 0), []) for index, text in enumerate(texts)]
    with counting_reads() as reads:
        trees = backend.search(segments, 3, 1.0)
    assert reads == {"cpu": 1}

    for text, tree in zip(texts, trees, strict=True):
        beam, paths = [(0.0, ())], {-1: ()}
        for level in range(3):
            following = [logprobs(eager.run([reading(causal_rows([*text, *path], 0))])[0])[-1] for _, path in beam]
            children = (
                (score + odds, (*path, token))
                for (score, path), own in zip(beam, following, strict=True)
                for token, odds in enumerate(own)
            )
            beam = sorted(children, reverse=True)[:WIDTH]
            for index, (score, path) in enumerate(beam, level * WIDTH):
                paths[index] = (*paths[tree[index].parent], tree[index].token)
                assert (paths[index], tree[index].logprob) == (path, pytest.approx(score, abs=1e-3))


def test_a_draft_model_on_the_device_changes_no_answer_and_saves_passes(open_compiled, model_copy, monkeypatch):
    """The model drafts for itself. It writes only letters, since half a character stops a draft."""
    tensors = safetensors.numpy.load_file(model_copy / "model.safetensors")
    tensors["lm_head.weight"] *= 6 * np.isin(np.arange(tiny.VOCABULARY), range(67, 93))[:, None]
    safetensors.numpy.save_file(tensors, model_copy / "model.safetensors")
    monkeypatch.setattr(choose_drafter, "relative_price", lambda *_: 0.05)
    monkeypatch.setattr(PassCost, "__call__", lambda self, rows, *_: 1 + rows / 1000)
    runtime = open_compiled(model_copy, draft_model=model_copy)
    prompts = ["Once upon a time", "def main():"]
    assert answers(runtime, prompts) == answers(runtime, prompts, [own | {"decoding": "plain"} for own in HELD])
    assert Model(runtime).complete(prompts[0], **GREEDY).timings.forward_passes <= GREEDY["max_tokens"] / 3


def test_dflash_drafts_as_it_does_eagerly_and_a_cycle_waits_twice(open_compiled, open_runtime, monkeypatch):
    monkeypatch.setattr(PassCost, "__call__", lambda self, rows, *_: 1 + rows / 1000)
    folder, expected = golden.FOLDER / "dflash", golden.expected("dflash")
    options = {"denoiser": folder / "draft", "context": 256}
    runtimes = open_compiled(folder / "target", **options), open_runtime(folder / "target", **TORCH, **options)
    for prompt, output in zip(expected["prompts"], expected["runs"][0]["outputs"], strict=True):
        ours, eager = (Model(own).complete(prompt["input_ids"], temperature=0, max_tokens=40) for own in runtimes)
        assert ours.token_ids == output["output_ids"]
        assert ours.timings.forward_passes == eager.timings.forward_passes <= len(output["acceptance_lengths"])

    def guesses(runtime):
        """After more rows than a bucket holds, and then a tree of which one path is kept."""
        backend, denoiser = runtime.backend, runtime.engine.drafter.denoiser
        for rows, kept in (
            (causal_rows(range(70), 0), range(70)),
            (tree_rows([5, 6, 7, 8], [-1, 0, 0, 2], 70), [0, 2, 3]),
        ):
            segment = Segment([3, 1, 0, 2], rows, [LogitsRequest(0)], hidden_layers=denoiser.hidden_layers)
            with counting_reads() as reads:
                [output] = backend.run([segment])
                backend.accept(segment, output, kept)
                state = denoiser.observe(segment.pages, rows[0].slot, output.states[kept], [])
                slots = denoiser.denoise(segment.pages, rows[0].slot + len(kept), state, [9], 0)
                ranked = [denoiser.refine(slot, None, [0], [[]])[1][0] for slot in slots]
        return ranked, reads, output.states.size

    (ours, reads, states_sent), (eager, *_) = map(guesses, runtimes)
    assert ours == [pytest.approx(own, abs=1e-4) for own in eager]
    assert (reads, states_sent) == ({"cpu": 2}, 0)


def test_gemmas_canvases_are_conditioned_as_transformers_has_them(gemma, open_compiled):  # noqa: F811
    reference = gemma[1]._runtime
    runtime = open_compiled(reference.checkpoint.folder, (16, 64, 128))
    prompts, settings = [tiny.tokens(length, length) for length in (3, 20, 150)], [WARM | {"temperature": 1}]
    wanted = answers(reference, prompts, settings)
    assert answers(runtime, prompts, settings) == wanted
    runtime.backend.stay_eager()
    assert answers(runtime, prompts, settings) == wanted
    with pytest.raises(RequestError, match="without compiling"):
        runtime.backend.place_images([1], ["data:,"])


def test_a_closed_model_leaves_no_weights_behind(model_folder, monkeypatch):
    replaying.install(monkeypatch, (16,))
    with unmask.load(model_folder, device="cpu", compile=True) as model:
        held = weakref.ref(model._runtime.backend.tensors["embed.weight"])
    assert held() is None


def test_rows_that_fill_a_bucket_are_nearly_free(open_compiled, monkeypatch):
    monkeypatch.setattr(compiled_backend.CompiledBackend, "_seconds", lambda _, rows: {16: 3, 64: 2.9, 256: 4.5}[rows])
    cost = open_compiled(buckets=(16, 64, 256)).backend.cost
    assert 1 == cost(1, 0) < cost(2, 0) < cost(63, 0) < 1.15
    assert 1.5 < cost(65, 0) < cost(256, 0) < cost(1000, 0)


def test_if_compiling_fails_one_line_says_why_and_answers_are_the_same(open_runtime, monkeypatch, capsys):
    def refusing(*_):
        raise OSError("no C++ compiler\nand a long story")

    monkeypatch.setattr(graphs, "COMPILER", refusing)
    runtime = open_runtime(**TORCH, compile=True)
    [line] = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Compiling")]
    assert "eagerly" in line
    assert "no C++ compiler" in line
    assert "compiled" not in runtime.describe()[0]
    assert answers(runtime, ["Hi"]) == answers(open_runtime(**TORCH), ["Hi"])


def test_recurrent_layers_are_served_eagerly_and_say_so(open_runtime, tmp_path, capsys):
    layered.write_family(tmp_path, "qwen 3.5")
    assert type(open_runtime(tmp_path, **TORCH, compile=True).backend) is TorchBackend
    assert "eagerly, as its recurrent layers" in capsys.readouterr().err


def test_compiling_chooses_the_torch_backend_and_refuses_the_native_one(open_compiled, open_runtime):
    assert open_compiled(backend="auto", weights=None).backend.weights == "float32"
    with pytest.raises(UnmaskError, match="is for the torch backend"):
        open_runtime(backend="native", compile=True)


def test_running_out_of_memory_fails_that_request_alone(open_compiled, monkeypatch):
    runtime = open_compiled()
    [wanted] = answers(runtime, ["Hi"], [GREEDY])
    load = runtime.backend.stack.load

    def crowded(segments):
        if any(row.slot > 100 for segment in segments for row in segment.rows):
            raise torch.OutOfMemoryError
        return load(segments)

    monkeypatch.setattr(runtime.backend.stack, "load", crowded)
    short, long = (Model(runtime).stream(prompt, **GREEDY) for prompt in ("Hi", tiny.tokens(300)))
    with pytest.raises(UnavailableError, match="ran out of memory"):
        long.reply()
    assert short.reply().token_ids == wanted


def test_what_is_not_finite_does_not_spoil_a_page_for_its_next_owner(open_compiled):
    backend = open_compiled().backend
    segment = reading(causal_rows([5, 6], 0), [1])
    wanted = logprobs(backend.run([segment])[0])
    backend.tensors["embed.weight"][7] = torch.nan
    assert backend.run([reading(causal_rows([7] * 8, 0), [1])])[0].samples[0].token < 0
    np.testing.assert_array_equal(logprobs(backend.run([segment])[0]), wanted)


def test_the_gpu_benchmark_imports_only_pytorch_numpy_and_our_python():
    script = """
import sys, torch._dynamo, torch._inductor
before = set(sys.modules)
from benchmarks.gpu.__main__ import import_bare
import_bare("unmask", "unmask.families")
import benchmarks.gpu.steps
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
print("unmask._core" in sys.modules)
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=True)
    assert set(done.stdout.split()) - {"torch", "numpy"} == {"benchmarks", "unmask", "False"}
