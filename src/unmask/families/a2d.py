"""Tiny-A2D: small Qwens retrained to denoise a whole canvas (mdlm) or a block at a time (bd3lm).

Their configs are their parents', with no mask token, no block length and nothing to tell the two apart.
"""

from dataclasses import replace

from unmask.families import qwen2, qwen3
from unmask.families.architecture import Diffusion
from unmask.families.layout import Layout, usual_layout
from unmask.families.source import ModelFiles

PARENTS = {"A2DQwen2LMHeadModel": qwen2.architecture, "A2DQwen3LMHeadModel": qwen3.architecture}


def layout(source: ModelFiles) -> Layout:
    config = source.config
    variant = source.choose_variant("mdlm", "bd3lm")
    mask = source.mask("<|mask|>")
    diffusion = Diffusion(variant, "full", mask) if variant == "mdlm" else Diffusion(variant, "blocks", mask, block=32)
    return replace(
        usual_layout(config, replace(PARENTS[config.architecture](config), diffusion=diffusion)),
        variant=variant,
        end_tokens=source.tokens.find("<|im_end|>"),
        template_defaults={"enable_thinking": False},
    )
