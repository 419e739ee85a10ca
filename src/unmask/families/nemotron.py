"""Nemotron-Labs-Diffusion: a Ministral 3 that both predicts the next token and denoises a block after its text."""

import math
from dataclasses import replace

from unmask.families import llama
from unmask.families.architecture import Adapter, Diffusion
from unmask.families.config import Config
from unmask.families.layout import LONGEST_BLOCK, Layout, Names, usual_layout
from unmask.families.rope import query_scaling
from unmask.families.source import ModelFiles

ADAPTER_CONFIG = "linear_spec_lora/adapter_config.json"
_ADAPTER_WEIGHTS = "linear_spec_lora/adapter_model.safetensors"
_PLAIN_LORA = {"peft_type": "LORA", "use_dora": False, "fan_in_fan_out": False, "rank_pattern": {}, "alpha_pattern": {}}


class _Names(Names):
    def of(self, layer: int, tensor: str) -> str:
        stored = super().of(layer, tensor)
        return f"base_model.model.{stored}" if tensor.startswith("adapter") else stored


_NAMES = _Names(
    embedding="encoder.embed_tokens",
    layers="encoder.layers",
    norm="encoder.norm",
    head="diffusion_head",
    modules={"adapter_in": "self_attn.o_proj.lora_A", "adapter_out": "self_attn.o_proj.lora_B"},
)


def layout(source: ModelFiles) -> Layout:
    config = source.config.with_defaults(head_dim=128, rms_norm_eps=1e-5, rope_theta=1e6)
    config.expect("dlm_paradigm", "bidirectional")
    config.expect("sliding_window", None)
    block = config.size("block_size", 32, most=LONGEST_BLOCK)
    adapter = _adapter(source.file(ADAPTER_CONFIG))
    architecture = replace(
        llama.architecture(config),
        query_scaling=query_scaling(config),
        adapter=adapter,
        diffusion=Diffusion("nemotron", "causal", source.mask(), block, autoregressive=True),
    )
    return replace(
        usual_layout(config, architecture, _NAMES),
        further_files=[_ADAPTER_WEIGHTS] if adapter else [],
        end_tokens=source.tokens.find("<|im_end|>"),
    )


def _adapter(config: Config) -> Adapter | None:
    """The optional one that aligns its drafts with its own checks."""
    if not config.values:
        return None
    for key, value in _PLAIN_LORA.items():
        config.expect(key, value)
    rank = config.size("r")
    return Adapter(rank, config.number("lora_alpha") / (math.sqrt(rank) if config.get("use_rslora") else rank))
