"""Tiny checkpoints in each published family's layout, with the logits and tokens of that family's own code."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

FOLDER = Path(__file__).parents[1] / "goldens"
# Each one's variant, where its config cannot tell.
MODELS = {
    "llada": None,
    "dream": None,
    "a2d-qwen3-mdlm": "mdlm",
    "a2d-qwen3-bd3lm": "bd3lm",
    "llada2-moe": "2.0",
    "sdar": None,
    "fast-dllm-v2": None,
    "nemotron-diffusion": None,
}


def expected(name):
    return json.loads((FOLDER / name / "expected.json").read_text("utf-8"))


def logits(name):
    return safetensors.numpy.load_file(FOLDER / name / "logits.safetensors")


def copy(name, parent, as_name="copy"):
    return shutil.copytree(FOLDER / name, parent / as_name)


def add_adapter(folder, rank=4, alpha=16, **config):
    """Gives a copy of Nemotron's golden a random drafting adapter, as PEFT saves one, and returns its tensors."""
    random, shapes = np.random.default_rng(0), {"A": (rank, 128), "B": (64, rank)}
    tensors = {
        f"base_model.model.encoder.layers.{layer}.self_attn.o_proj.lora_{side}.weight": random.normal(0, 0.1, shape)
        for layer in range(2)
        for side, shape in shapes.items()
    }
    (adapter := folder / "linear_spec_lora").mkdir()
    safetensors.numpy.save_file({k: v.astype("f") for k, v in tensors.items()}, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": ["o_proj"], **config}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    return tensors
