"""Families with windows, shared keys, experts or recurrent layers: against transformers, and under the engine."""

import json

import numpy as np
import pytest

from tests.backends.test_backends import BACKENDS, logprobs, reading, run_in_slices
from tests.support import tiny
from tests.support.layered import FAMILIES, reference_logprobs, write_family
from unmask import _core
from unmask.backends.interface import causal_rows, tree_rows
from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.model import Model


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_tokens_are_the_references(family, tmp_path, open_runtime):
    reference, tokens = write_family(tmp_path, family), tiny.tokens(150)
    wanted = reference_logprobs(reference, tokens)
    for backend in BACKENDS:
        runtime = open_runtime(tmp_path, backend=backend, weights="float32", threads=1)
        np.testing.assert_allclose(run_in_slices(runtime.backend, tokens), wanted, atol=1e-3)
        answer = Model(runtime).complete(tokens[:70], max_tokens=6, temperature=0, ignore_eos=True).token_ids
        assert reference_logprobs(reference, tokens[:70] + answer)[69:-1].argmax(axis=1).tolist() == answer

    def error(backend, weights):
        got = run_in_slices(open_runtime(tmp_path, backend=backend, weights=weights, threads=1).backend, tokens)
        return (np.exp(wanted) * (wanted - got)).sum(axis=1).mean()

    unrelated = (np.exp(wanted) * (wanted - np.roll(wanted, 1, axis=0))).sum(axis=1).mean()
    assert max(error("native", "int8"), error("torch", "bfloat16")) < unrelated / 20


@pytest.mark.parametrize("family", ["gemma 4, small", "qwen 3.5, experts"])
def test_every_instruction_set_agrees_with_the_reference(family, tmp_path, open_runtime, monkeypatch):
    wanted = reference_logprobs(write_family(tmp_path, family), tiny.tokens(150))
    for kernels in _core.kernels()[1:]:
        monkeypatch.setenv("UNMASK_KERNELS", kernels)
        backend = open_runtime(tmp_path, weights="float32", threads=1).backend
        np.testing.assert_allclose(run_in_slices(backend, tiny.tokens(150)), wanted, atol=1e-3)


@pytest.mark.parametrize("family", ["gemma 4, small", "qwen 3.5", "mistral"])
def test_a_tree_deeper_than_the_window_is_checked_and_a_path_of_it_kept(family, tmp_path, open_runtime):
    reference = write_family(tmp_path, family, **{} if "qwen" in family else {"sliding_window": 3})
    text, nodes = tiny.tokens(30), tiny.tokens(9, seed=1)
    parents, path = [-1, 0, 0, 1, 2, 4, 4, 6, 7], [0, 2, 4, 6, 7, 8]
    wanted = reference_logprobs(reference, [*text, *(nodes[node] for node in path), 20])
    for name in BACKENDS:
        backend = open_runtime(tmp_path, backend=name, weights="float32", threads=1).backend
        backend.run([reading(causal_rows(text[:28], 0))])
        segment = reading(causal_rows(text[28:], 28) + tree_rows(nodes, parents, 30))
        [output] = backend.run([segment])
        kept = [0, 1, *(2 + node for node in path)]
        backend.accept(segment, output, kept)
        [after] = backend.run([reading(causal_rows([20], 36))])
        np.testing.assert_allclose([*logprobs(output)[kept], *logprobs(after)], wanted[28:], atol=1e-3)


@pytest.mark.parametrize("family", ["qwen 3, experts", "qwen 3.5, experts"])
def test_experts_are_the_same_stacked_or_apart(family, tmp_path):
    reference = write_family(tmp_path, family)
    before = Checkpoint(tmp_path)
    first = {name: before.read(name) for name in before.names}
    reference.save_pretrained(tmp_path, save_original_format=False)
    after = Checkpoint(tmp_path)
    assert before._layout.locations != after._layout.locations
    assert all(np.array_equal(after.read(name), tensor) for name, tensor in first.items())


def test_gemmas_two_spellings_of_its_larger_heads_agree(tmp_path):
    write_family(tmp_path, "gemma 4, experts")
    saved = Checkpoint(tmp_path).architecture
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    tiny.edit_json(
        tmp_path / "config.json", text_config=text | {"global_head_dim": 40, "num_global_key_value_heads": 1}
    )
    assert Checkpoint(tmp_path).architecture == saved


REFUSED = {
    "gemma 4, small": {
        "hidden_activation": "relu",
        "use_bidirectional_attention": "all",
        "attn_logit_softcapping": 50.0,
        "vocab_size_per_layer_input": 100,
        "per_layer_config": {"1": {"intermediate_size": 8}},
        "num_kv_shared_layers": 4,
        "layer_types": ["chunked_attention"] * 5,
    },
    "qwen 3.5": {
        "attn_output_gate": False,
        "output_gate_type": "sigmoid",
        "hidden_act": "gelu",
        "linear_num_value_heads": 3,
        "layer_types": ["full_attention"],
    },
    "qwen 3, experts": {"use_sliding_window": True, "num_experts_per_tok": 99, "mlp_only_layers": "none"},
    "mistral": {"sliding_window": -1, "model_type": "mistral4"},
}


@pytest.mark.parametrize("family", REFUSED)
def test_a_key_that_is_not_implemented_is_refused_by_name(family, tmp_path):
    write_family(tmp_path, family)
    config = json.loads((tmp_path / "config.json").read_text())
    for key, value in REFUSED[family].items():
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(UnmaskError, match=f"sets {key} to"):
            Checkpoint(tmp_path)
