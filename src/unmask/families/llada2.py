"""LLaDA 2.0 and 2.1: a mixture of experts that denoises blocks. The two differ in their sampler alone."""

from dataclasses import replace

from unmask.families.architecture import Diffusion, Experts
from unmask.families.config import Config
from unmask.families.layout import LONGEST_BLOCK, MAX_EXPERTS, Layout, Names, usual_architecture, usual_layout
from unmask.families.source import ModelFiles

_ASSUMED = {"use_qk_norm": True, "use_bias": True, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
_REQUIRED = {
    "score_function": "sigmoid",
    "norm_topk_prob": True,
    "moe_router_enable_expert_bias": True,
    "use_rmsnorm": True,
    "norm_head": False,
    "norm_softmax": False,
    "expert_capacity": None,  # LLaDA 2.2, which routes a block as a whole
}
_MODULES = {
    **dict.fromkeys("qkv", "attention.query_key_value"),
    "q_norm": "attention.query_layernorm",
    "k_norm": "attention.key_layernorm",
    "out": "attention.dense",
    "router": "mlp.gate",
}


def layout(source: ModelFiles) -> Layout:
    config = source.config.with_defaults(**_ASSUMED)
    variant = source.choose_variant("2.0", "2.1", otherwise="2.0")
    for key, value in _REQUIRED.items():
        config.expect(key, value)
    dense = usual_architecture(
        config,
        biased=["q", "k", "v"] * bool(config.get("use_qkv_bias")) + ["out"] * bool(config.get("use_bias")),
        qk_norm=bool(config.get("use_qk_norm")),
        rotary_share=config.number("partial_rotary_factor"),
    )
    config.expect("rotary_dim", 2 * len(dense.rope.frequencies))
    experts = _experts(config, dense.layers)
    sparse = replace(dense.specs[0], mlp=experts.mlp * config.size("num_shared_experts"), experts=experts)
    first_sparse = min(config.size("first_k_dense_replace", 0, least=0), dense.layers)
    specs = dense.specs[:first_sparse] + (sparse,) * (dense.layers - first_sparse)
    mask = source.mask("<|mask|>", otherwise=156895)
    block = config.size("block_size", 32, most=LONGEST_BLOCK)
    architecture = replace(dense, specs=specs, diffusion=Diffusion(f"llada{variant}", "blocks", mask, block))

    class MoeNames(Names):
        def of(self, layer: int, tensor: str) -> str:
            *owner, module, kind = tensor.split(".")
            if specs[layer].experts and module in ("gate", "up", "down"):
                return f"{self.layers}.{layer}.mlp.{'.'.join(owner) or 'shared_experts'}.{module}_proj.{kind}"
            return super().of(layer, tensor.replace("preference", "expert_bias"))

    names = MoeNames(embedding="model.word_embeddings", modules=_MODULES)
    # Its code has the end token built in, and the config knows that one only as padding.
    ends = [config.get("pad_token_id"), *source.tokens.find("<|endoftext|>", "<|role_end|>")]
    return replace(usual_layout(config, architecture, names), variant=variant, end_tokens=ends)


def _experts(config: Config, layers: int) -> Experts:
    count = config.size("num_experts", most=MAX_EXPERTS // layers)
    width = config.size("moe_intermediate_size")
    groups = config.size("n_group", 8, most=count // 2)
    if count % groups:
        raise config.wrong("n_group", "a divisor of num_experts")
    chosen_groups = config.size("topk_group", 4, most=groups)
    return Experts(
        count=count,
        chosen=config.size("num_experts_per_tok", least=2, most=count // groups * chosen_groups),
        mlp=width,
        groups=groups,
        chosen_groups=chosen_groups,
        scale=config.number("routed_scaling_factor", 2.5),
    )
