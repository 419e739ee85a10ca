"""Llama 2 and 3, SmolLM2 and their kin."""

from unmask.families.architecture import Architecture
from unmask.families.config import Config
from unmask.families.layout import Layout, usual_architecture, usual_layout
from unmask.families.source import ModelFiles


def architecture(config: Config) -> Architecture:
    attention = ["q", "k", "v", "out"] if config.get("attention_bias") else []
    mlp = ["gate", "up", "down"] if config.get("mlp_bias") else []
    return usual_architecture(config, biased=attention + mlp)


def layout(source: ModelFiles) -> Layout:
    return usual_layout(source.config, architecture(source.config))
