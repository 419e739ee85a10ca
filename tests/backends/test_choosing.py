"""Which backend and weights a machine with a GPU gets. The GPU is only described: nothing is loaded onto it."""

from types import SimpleNamespace

import pytest
import torch

from unmask.backends import choose
from unmask.backends import torch as torch_backends
from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint


@pytest.fixture
def open_beside(monkeypatch, model_folder):
    def open_one(memory, major, name="auto", device=None, weights=None):
        monkeypatch.setattr(choose, "_has_cuda", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        gpu = SimpleNamespace(total_memory=memory, major=major)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(torch_backends, "open_torch", lambda _, device, weights, *rest: (device, weights))
        return choose.open_backend(Checkpoint(model_folder), name, device, weights, 1, None)

    return open_one


def test_bfloat16_is_the_default_only_where_the_gpu_has_it(open_beside):
    assert open_beside(2**34, major=8) == ("cuda", "bfloat16")
    assert open_beside(2**34, major=7) == ("cuda", "float32")
    assert open_beside(2**34, major=7, weights="bfloat16") == ("cuda", "bfloat16")


def test_a_model_too_large_for_the_gpu_runs_natively_unless_the_gpu_was_asked_for(open_beside):
    assert open_beside(2**20, major=8).description.endswith("as it does not fit the GPU")
    for asked in ({"name": "torch"}, {"device": "cuda"}, {"weights": "bfloat16"}):
        with pytest.raises(UnmaskError, match="and the GPU has"):
            open_beside(2**20, major=8, **asked)
