"""Qwen 2 and 2.5. Queries, keys and values always have a bias, though no config key says so."""

from unmask.checkpoint.config import Config
from unmask.checkpoint.families.layout import Layout, usual_layout


def layout(config: Config) -> Layout:
    return usual_layout(config, biased=["q", "k", "v"])
