"""Qwen 3. Queries and keys are normed per head, and a head's size does not follow from the model's width."""

from unmask.checkpoint.config import Config
from unmask.checkpoint.families.layout import Layout, usual_layout


def layout(config: Config) -> Layout:
    biased = ["q", "k", "v", "out"] if config.get("attention_bias") else []
    return usual_layout(config, biased=biased, qk_norm=True, default_head_dim=128)
