"""Merges an abridged update into a file. No model is involved: what a program cannot tell is left as a Doubt."""

from unmask.editing.merging.splice import Doubt, Merge, merge

__all__ = ["Doubt", "Merge", "merge"]
