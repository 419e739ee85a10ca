"""Tests on real weights never download them. `.ci/run` does so first."""

import pytest
from huggingface_hub import try_to_load_from_cache


def needs(model):
    missing = not isinstance(try_to_load_from_cache(model, "model.safetensors"), str)
    return pytest.mark.skipif(missing, reason=f"{model} has not been downloaded")
