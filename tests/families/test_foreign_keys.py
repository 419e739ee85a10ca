"""A config key that would change the arithmetic is implemented or refused."""

import pytest

from tests.support import tiny
from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sliding_window", 64),
        ("attention_chunk_size", 64),
        ("final_logit_softcapping", 30.0),
        ("embedding_multiplier", 12),
        ("is_causal", False),
        ("no_rope_layers", [1, 0]),
    ],
)
def test_a_llama_with_another_networks_key_is_refused(key, value, model_copy):
    tiny.edit_json(model_copy / "config.json", **{key: value})
    with pytest.raises(UnmaskError, match=f"sets {key} to .* does not implement"):
        Checkpoint(model_copy)


def test_so_is_one_among_the_rotary_settings(model_copy):
    tiny.edit_json(model_copy / "config.json", rope_parameters={"llama_4_scaling_beta": 0.1})
    with pytest.raises(UnmaskError, match="llama_4_scaling_beta"):
        Checkpoint(model_copy)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": None},
        {"sliding_window": 512},
        {"sliding_window": 64, "use_sliding_window": False},
        {"embedding_multiplier": 1.0, "is_causal": True},
        {"unsloth_version": "2025.1", "pretraining_tp": 2},
    ],
)
def test_keys_that_change_nothing_are_let_be(changes, model_copy, model_folder):
    tiny.edit_json(model_copy / "config.json", **changes)
    assert Checkpoint(model_copy).architecture == Checkpoint(model_folder).architecture
