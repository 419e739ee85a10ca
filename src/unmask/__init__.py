"""Serve language models by parallel denoising. The names below are the whole public Python API."""

from unmask.errors import RequestError, UnmaskError
from unmask.model import Model, Stream, load
from unmask.reply import Chunk, Reply, Timings, Usage

__all__ = ["Chunk", "Model", "Reply", "RequestError", "Stream", "Timings", "UnmaskError", "Usage", "load"]
