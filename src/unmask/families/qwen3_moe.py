"""Qwen 3's mixtures of experts, such as 30B-A3B and Qwen3-Coder."""

from dataclasses import replace

from unmask.families import qwen3
from unmask.families.layout import Layout, Names, softmax_experts, usual_layout
from unmask.families.source import ModelFiles
from unmask.families.text_model import fitting

_NAMES = Names(modules={"router": "mlp.gate"})


def layout(source: ModelFiles) -> Layout:
    config = source.config.with_defaults(
        head_dim=source.config.size("hidden_size") // source.config.size("num_attention_heads"),
        num_experts=source.config.get("num_local_experts"),
        max_position_embeddings=32768,
    )
    dense = qwen3.architecture(config)
    experts = replace(softmax_experts(config, dense.layers), normalised=bool(config.get("norm_topk_prob")))
    sparse = replace(dense.specs[0], mlp=0, experts=experts)
    step = config.size("decoder_sparse_step", 1)
    unrouted = config.checked("mlp_only_layers", [], list[int], "a list of layers")
    specs = tuple(own if index in unrouted or (index + 1) % step else sparse for index, own in enumerate(dense.specs))
    return fitting(usual_layout(config, replace(dense, specs=specs), _NAMES), config, _NAMES)
