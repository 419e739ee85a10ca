"""Serve language models by parallel denoising. The names below are the whole public Python API."""

import importlib
from typing import TYPE_CHECKING

from unmask.errors import RequestError, UnmaskError
from unmask.reply import Chunk, Decision, Frame, FrameToken, Logprob, PromptProgress, Reply, Timings, ToolCall, Usage

if TYPE_CHECKING:
    from unmask.model import Model, load
    from unmask.stream import Stream

    __version__: str
else:

    def __getattr__(name: str) -> object:
        """The engine takes a second to import, which commands such as `unmask list` do without."""
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("unmask")
        if module := {"Model": "model", "load": "model", "Stream": "stream"}.get(name):
            return getattr(importlib.import_module(f"unmask.{module}"), name)
        raise AttributeError(f"module 'unmask' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})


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
