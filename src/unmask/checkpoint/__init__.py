"""From a hub name or a folder to an Architecture and its tensors."""

from unmask.checkpoint.architecture import Architecture, Rope
from unmask.checkpoint.reader import Checkpoint

__all__ = ["Architecture", "Checkpoint", "Rope"]
