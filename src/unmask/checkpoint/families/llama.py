"""Llama 2 and 3, SmolLM2 and their kin."""

from unmask.checkpoint.config import Config
from unmask.checkpoint.families.layout import Layout, usual_layout


def layout(config: Config) -> Layout:
    attention = ["q", "k", "v", "out"] if config.get("attention_bias") else []
    mlp = ["gate", "up", "down"] if config.get("mlp_bias") else []
    return usual_layout(config, biased=attention + mlp)
