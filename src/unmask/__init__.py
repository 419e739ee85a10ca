"""Serve language models by parallel denoising. The names below are the whole public Python API."""

import importlib.metadata

from unmask.errors import RequestError, UnmaskError
from unmask.model import Model, load
from unmask.reply import Chunk, Decision, Frame, FrameToken, Logprob, PromptProgress, Reply, Timings, ToolCall, Usage
from unmask.stream import Stream

__version__ = importlib.metadata.version("unmask")
__all__ = [
    "Chunk",
    "Decision",
    "Frame",
    "FrameToken",
    "Logprob",
    "Model",
    "PromptProgress",
    "Reply",
    "RequestError",
    "Stream",
    "Timings",
    "ToolCall",
    "UnmaskError",
    "Usage",
    "load",
]
