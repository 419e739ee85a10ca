"""From a hub name or a folder to an Architecture and its tensors."""

from unmask.checkpoint.architecture import Architecture, Diffusion, Rope
from unmask.checkpoint.reader import Checkpoint

__all__ = ["Architecture", "Checkpoint", "Diffusion", "Rope"]
