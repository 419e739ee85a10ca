"""Serve language models by parallel denoising. The names below are the whole public Python API."""

from unmask.errors import RequestError, UnmaskError
from unmask.model import Model, load
from unmask.reply import Chunk, Decision, Frame, FrameToken, Logprob, PromptProgress, Reply, Timings, ToolCall, Usage
from unmask.stream import Stream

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
