"""The step loop, with its scheduler and its pages of KV cache."""

from unmask.engine.job import Job, Listener
from unmask.engine.loop import Engine, Load

__all__ = ["Engine", "Job", "Listener", "Load"]
