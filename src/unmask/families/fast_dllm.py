"""Fast-dLLM v2: Qwen 2.5 retrained to denoise blocks, still predicting one place ahead."""

from dataclasses import replace

from unmask.families import qwen2
from unmask.families.architecture import Diffusion
from unmask.families.layout import LONGEST_BLOCK, Layout, usual_layout
from unmask.families.source import ModelFiles


def layout(source: ModelFiles) -> Layout:
    mask = source.mask("|<MASK>|", otherwise=151665)
    block = source.config.size("bd_size", 32, most=LONGEST_BLOCK)
    diffusion = Diffusion("fast-dllm-v2", "blocks", mask, block, shifted=True)
    return usual_layout(source.config, replace(qwen2.architecture(source.config), diffusion=diffusion))
