"""Serve language models by parallel denoising. The names below are the whole public Python API."""

from unmask.errors import RequestError, UnmaskError
from unmask.model import Model, Stream, load
from unmask.reply import Chunk, Frame, FrameToken, Logprob, PromptProgress, Reply, Timings, ToolCall, Usage

__all__ = [
    "Chunk",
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
