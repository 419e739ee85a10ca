"""The step loop, with its scheduler and its pages of KV cache."""

from unmask.engine.loop import Engine, Load
from unmask.engine.request import Listener, Request

__all__ = ["Engine", "Listener", "Load", "Request"]
