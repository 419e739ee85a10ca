"""Both backends against transformers, and the contract of a pass."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from tests.support import tiny
from unmask import _core
from unmask.backends.interface import LogitsRequest, Row, Sampling, Segment, block_rows, causal_rows, tree_rows
from unmask.errors import UnmaskError

BACKENDS = ["native", "torch"]
PAGES = [7, 2, 5, 0, 9, 3]
OLD = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
VARIANTS = {
    "llama": {},
    "llama, tied and sharded": {"tie_word_embeddings": True, "shard_size": "60KB"},
    "llama with biases, bfloat16": {"attention_bias": True, "mlp_bias": True, "head_dim": 40, "dtype": torch.bfloat16},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}},
    "llama3": {
        "rope_parameters": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **OLD,
        }
    },
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 16.0, **OLD}},
    "yarn, tuned": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 16.0,
            "beta_fast": 4.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
            **OLD,
        }
    },
    "smollm3": {"family": "SmolLM3", "num_hidden_layers": 5, "pad_token_id": 0},
    "smollm3, listing its layers": {"family": "SmolLM3", "no_rope_layers": [0, 1], "pad_token_id": 0},
    "qwen2": {"family": "Qwen2", "dtype": torch.float16},
    "qwen2.5 with yarn, sharded": {
        "family": "Qwen2",
        "shard_size": "60KB",
        "rope_parameters": {"rope_type": "yarn", "factor": 16.0, **OLD},
    },
    "qwen3": {"family": "Qwen3", "head_dim": 32, "tie_word_embeddings": True},
}


def reference(folder, tokens, visible=None, positions=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mask = None if visible is None else torch.where(torch.tensor(visible), 0, -torch.inf)[None, None]
    at = None if positions is None else torch.tensor([positions])
    with torch.no_grad():
        return model(torch.tensor([tokens]), attention_mask=mask, position_ids=at, output_hidden_states=True)


def reference_logprobs(*arguments):
    return reference(*arguments).logits[0].log_softmax(-1).numpy()


def reading(rows, pages=PAGES):
    return Segment(pages, rows, [LogitsRequest(index) for index in range(len(rows))], top=tiny.VOCABULARY)


def logprobs(output):
    return np.array([[logprob for _, logprob in sorted(sample.top)] for sample in output.samples])


def run_in_slices(backend, tokens, cuts=(0, 70, 71, 150)):
    slices = [causal_rows(tokens[a:b], a) for a, b in itertools.pairwise(cuts)]
    return np.concatenate([logprobs(backend.run([reading(rows)])[0]) for rows in slices])


@pytest.mark.parametrize("variant", VARIANTS)
def test_families_match_transformers(variant, tmp_path, open_runtime):
    folder, tokens = tiny.write_model(tmp_path, **VARIANTS[variant]), tiny.tokens(150)
    wanted = reference_logprobs(folder, tokens)
    for backend in BACKENDS:
        got = run_in_slices(open_runtime(folder, backend=backend, weights="float32").backend, tokens)
        np.testing.assert_allclose(got, wanted, atol=3e-4)
    for backend, weights in (("native", "int8"), ("torch", "bfloat16")):
        got = run_in_slices(open_runtime(folder, backend=backend, weights=weights).backend, tokens)
        assert (np.exp(wanted) * (wanted - got)).sum(axis=1).mean() < 0.01  # a wrong network is off by about 1


def test_rope_scaling_in_its_older_spelling(model_copy, open_runtime):
    tiny.edit_json(
        model_copy / "config.json", rope_parameters=None, rope_theta=300, rope_scaling={"type": "linear", "factor": 2.0}
    )
    tokens = tiny.tokens(150)
    got = run_in_slices(open_runtime(model_copy, weights="float32").backend, tokens)
    np.testing.assert_allclose(got, reference_logprobs(model_copy, tokens), atol=3e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_causal_block_full_and_tree_attention_share_a_pass(backend, model_folder, open_runtime):
    text = tiny.tokens(45)
    layouts = [
        causal_rows(text, 0),
        block_rows(text[:20], 0) + block_rows(text[20:40], 20),
        block_rows(text[:33], 0),
        causal_rows(text[:29], 0) + tree_rows(text[29:36], [-1, 0, 0, 1, 2, 2, 4], 29),
    ]
    segments = [reading(rows, [2 * index + 1, 2 * index]) for index, rows in enumerate(layouts)]
    outputs = open_runtime(backend=backend, weights="float32").backend.run(segments)
    for rows, output in zip(layouts, outputs, strict=True):
        visible = [
            [s < row.kv_len or bool(row.tree_mask >> (s - row.kv_len) & 1) for s in range(len(rows))] for row in rows
        ]
        wanted = reference_logprobs(model_folder, [row.token for row in rows], visible, [row.position for row in rows])
        np.testing.assert_allclose(logprobs(output), wanted, atol=3e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_keeping_a_path_and_copying_a_page(backend, model_folder, open_runtime):
    backend, text = open_runtime(backend=backend, weights="float32").backend, tiny.tokens(30)
    backend.run([Segment(PAGES, causal_rows(text, 0) + tree_rows([10, 11, 12, 13, 14], [-1, 0, 0, 1, 2], 30), [])])
    backend.keep(PAGES, [30, 32, 34], 30)
    backend.copy_page(PAGES[0], 1)
    got = logprobs(backend.run([reading(causal_rows([20], 33), [1, PAGES[1]])])[0])
    np.testing.assert_allclose(got[0], reference_logprobs(model_folder, [*text, 10, 12, 14, 20])[-1], atol=3e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_taps_export_a_layers_output(backend, model_folder, open_runtime):
    text = tiny.tokens(9)
    segments = [
        Segment([0], causal_rows([5, 6], 0), [], hidden_layers=(1,)),
        Segment([1], causal_rows(text, 0), [], hidden_layers=(0,)),
    ]
    states = open_runtime(backend=backend, weights="float32").backend.run(segments)[1].states
    np.testing.assert_allclose(states[:, 0], reference(model_folder, text).hidden_states[1][0], atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_readout_applies_bias_and_mask_and_follows_the_accepted_path(backend, model_folder, open_runtime):
    backend, wanted = open_runtime(backend=backend, weights="float32").backend, reference_logprobs(model_folder, [9])[0]
    best, allowed = int(wanted.argmax()), np.isin(np.arange(tiny.VOCABULARY), [40, 41])
    rows = tree_rows([9, best + 1, best, 7], [-1, 0, 0, 1], 0)
    path = [LogitsRequest(0, score=33), LogitsRequest(1, after=0), LogitsRequest(2, after=0), LogitsRequest(3, after=1)]
    logits_requests = [*path, LogitsRequest(0, bias={50: 100}), LogitsRequest(0, allowed=allowed)]
    root, wrong, right, orphan, biased, masked = backend.run([Segment([0], rows, logits_requests)])[0].samples

    assert (root.token, wrong, orphan, biased.token) == (best, None, None, 50)
    assert right.token == reference_logprobs(model_folder, [9, best])[1].argmax()
    assert (root.logprob, root.scored) == pytest.approx((wanted[best], wanted[33]), abs=1e-4)
    assert root.entropy == pytest.approx(-(np.exp(wanted) * wanted).sum(), abs=1e-4)
    assert masked.logprob == pytest.approx(wanted[40:42].max() - np.logaddexp(*wanted[40:42]), abs=1e-4)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (2, 5, 1), (0.7, 0, 0.6), (1, 20, 0.5), (1, 0, 0)]
)
def test_sampling_has_the_right_distribution_and_the_same_noise_everywhere(
    temperature, top_k, top_p, model_folder, open_runtime
):
    scaled = reference_logprobs(model_folder, [9])[0].astype(float) / temperature
    order = np.argsort(-scaled)[: top_k or None]
    probabilities = np.exp(scaled[order]) / np.exp(scaled[order]).sum()
    order = order[: np.searchsorted(probabilities.cumsum(), top_p) + 1]
    probabilities = probabilities[: len(order)] / probabilities[: len(order)].sum()

    sampling, draws = Sampling(temperature, top_k, top_p, seed=3), 4000
    segment = Segment([0], [Row(9, 0, 0, 1)], [LogitsRequest(0, sampling.key(at)) for at in range(draws)], sampling)
    native, on_torch = (
        [sample.token for sample in open_runtime(backend=backend, weights="float32").backend.run([segment])[0].samples]
        for backend in BACKENDS
    )
    slow = [
        max(order, key=lambda t: scaled[t] + _core.gumbel(asked.key, int(t))) for asked in segment.logits_requests[:300]
    ]
    assert native[:300] == on_torch[:300] == slow
    counts = np.bincount(native, minlength=tiny.VOCABULARY)[order]
    assert counts.sum() == draws
    assert (np.abs(counts - draws * probabilities) < 4.5 * np.sqrt(draws * probabilities) + 2).all()


def test_noise_keys_never_collide():
    keys = {Sampling(seed=seed).key(at, step) for seed in range(-20, 20) for at in range(40) for step in range(10)}
    assert len(keys) == 40 * 40 * 10


@pytest.mark.parametrize("kernels", _core.kernels())
@pytest.mark.parametrize("weights", ["int8", "float32"])
def test_native_bits_depend_on_neither_slices_nor_threads(kernels, weights, open_runtime, monkeypatch):
    monkeypatch.setenv("UNMASK_KERNELS", kernels)
    tokens = tiny.tokens(150)
    whole = run_in_slices(open_runtime(weights=weights, threads=1).backend, tokens, (0, 150))
    single = run_in_slices(open_runtime(weights=weights, threads=3).backend, tokens, range(151))
    assert np.array_equal(whole, single)


def test_both_samplers_agree_under_any_settings(open_runtime):
    random, segments = np.random.default_rng(0), []
    for seed in range(200):
        sampling = Sampling(
            temperature=random.choice([0, 0.4, 1, 1.7]),
            top_k=random.choice([0, 0, 1, 12, 10**6]),
            top_p=random.choice([1, 1, 0.9, 0.3, 0]),
            min_p=random.choice([0, 0, 0.02, 0.3, 1]),
            repetition_penalty=random.choice([1, 1.3, 0.7]),
            shaped=bool(seed % 2),
        )
        allowed = random.random(tiny.VOCABULARY) < random.choice([0.05, 0.7, 1])
        asked = LogitsRequest(0, seed, bias={7: 2.5}, allowed=allowed, repeated=[7, *tiny.tokens(150, seed)])
        segments.append(Segment([0], [Row(9, 0, 0, 1)], [asked], sampling, top=1))
    native, on_torch = (
        [
            (sample.token, sample.logprob, sample.entropy, *sample.top[0])
            for (sample,), *_ in runtime.backend.run(segments)
        ]
        for runtime in (open_runtime(backend=backend, weights="float32", threads=1) for backend in BACKENDS)
    )
    np.testing.assert_allclose(on_torch, native, atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_smollm3_doubles_its_context_by_yarn_only_when_asked(backend, tmp_path, open_runtime):
    config = {"family": "SmolLM3", "no_rope_layers": [1, 0], "pad_token_id": 0}
    folder = tiny.write_model(tmp_path / "usual", max_position_embeddings=96, **config)
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 96, "rope_theta": 2e6}
    stretched = tiny.write_model(tmp_path / "yarn", max_position_embeddings=192, rope_parameters=yarn, **config)
    for context, twin in ((None, folder), (192, stretched)):
        runtime = open_runtime(folder, backend=backend, weights="float32", context=context)
        tokens = tiny.tokens(runtime.context)
        [output] = runtime.backend.run([reading(causal_rows(tokens, 0))])
        assert runtime.context == (context or 96)
        assert np.allclose(logprobs(output), reference_logprobs(twin, tokens), atol=1e-3)
    with pytest.raises(UnmaskError, match="context of 192 tokens"):
        open_runtime(folder, context=193)
