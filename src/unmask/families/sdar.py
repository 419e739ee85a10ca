"""SDAR: Qwen 3 retrained to denoise short blocks."""

import re
from dataclasses import replace

from unmask.families import qwen3
from unmask.families.architecture import Diffusion
from unmask.families.layout import LONGEST_BLOCK, Layout, usual_layout
from unmask.families.source import ModelFiles


def layout(source: ModelFiles) -> Layout:
    # Published configs may omit the block length. Where it is not 4, the name says so: SDAR-8B-Chat-b32.
    named = re.search(r"-b(8|16|32|64)$", source.name.lower())
    block = source.config.size("block_size", int(named[1]) if named else 4, most=LONGEST_BLOCK)
    diffusion = Diffusion("sdar", "blocks", source.mask("<|MASK|>", "<MASK>", otherwise=151669), block)
    architecture = replace(qwen3.architecture(source.config), diffusion=diffusion)
    return replace(
        usual_layout(source.config, architecture),
        end_tokens=source.tokens.find("<|im_end|>"),
        thinks="-sci" in source.name.lower(),  # all have Qwen 3's template, but only that one was trained to
    )
