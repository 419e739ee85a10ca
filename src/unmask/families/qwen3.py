"""Qwen 3. Queries and keys are normed per head, and a head's size does not follow from the model's width."""

from unmask.families.architecture import Architecture
from unmask.families.config import Config
from unmask.families.layout import Layout, usual_architecture, usual_layout
from unmask.families.source import ModelFiles


def architecture(config: Config) -> Architecture:
    config.get("sliding_window")  # off unless use_sliding_window is set, which is refused
    biased = ["q", "k", "v", "out"] if config.get("attention_bias") else []
    return usual_architecture(config.with_defaults(head_dim=128), biased=biased, qk_norm=True)


def layout(source: ModelFiles) -> Layout:
    return usual_layout(source.config, architecture(source.config))
