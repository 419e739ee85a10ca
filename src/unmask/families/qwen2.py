"""Qwen 2 and 2.5. Queries, keys and values always have a bias, though no config key says so."""

from unmask.families.architecture import Architecture
from unmask.families.config import Config
from unmask.families.layout import Layout, usual_architecture, usual_layout
from unmask.families.source import ModelFiles


def architecture(config: Config) -> Architecture:
    config.get("sliding_window")  # off unless use_sliding_window is set, which is refused
    return usual_architecture(config, biased=["q", "k", "v"])


def layout(source: ModelFiles) -> Layout:
    return usual_layout(source.config, architecture(source.config))
