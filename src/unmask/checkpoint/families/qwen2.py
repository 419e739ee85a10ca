"""Qwen 2 and 2.5. Queries, keys and values always have a bias, though no config key says so."""

from unmask.checkpoint.architecture import Architecture
from unmask.checkpoint.config import Config
from unmask.checkpoint.families.layout import Layout, usual_architecture, usual_layout
from unmask.checkpoint.families.source import Source


def architecture(config: Config) -> Architecture:
    return usual_architecture(config, biased=["q", "k", "v"])


def layout(source: Source) -> Layout:
    return usual_layout(source.config, architecture(source.config))
