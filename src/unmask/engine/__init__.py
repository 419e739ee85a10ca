"""The step loop, with its scheduler and its pages of KV cache."""

from unmask.engine.loop import Engine, Load
from unmask.engine.request import Job, Listener

__all__ = ["Engine", "Job", "Listener", "Load"]
