"""Dream, Dream-Coder and DiffuCoder: Qwen 2.5 retrained to see everything, still predicting one place ahead."""

from dataclasses import replace

from unmask.families import qwen2
from unmask.families.architecture import Diffusion
from unmask.families.layout import Layout, usual_layout
from unmask.families.source import ModelFiles

_PARENTS_CONTEXT = 131072  # a config that says this was never updated
_TRAINED_CONTEXT = 2048


def layout(source: ModelFiles) -> Layout:
    source.config.expect("use_mrope", False)
    parent = qwen2.architecture(source.config)
    architecture = replace(
        parent,
        context=_TRAINED_CONTEXT if parent.context == _PARENTS_CONTEXT else parent.context,
        diffusion=Diffusion("dream", "full", source.mask("<|mask|>"), shifted=True),
    )
    ends = source.tokens.find("<|im_end|>", "<|dlm_pad|>")
    return replace(usual_layout(source.config, architecture), end_tokens=ends)
