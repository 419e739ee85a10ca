"""Code editing: filling in the middle, rewriting a region, and applying an update to a file."""

from unmask.editing.middle import asks_for_gap, fim
from unmask.editing.region import FENCED, edit
from unmask.editing.tags import Edit, Update, edit_of, update_of
from unmask.editing.update import apply

__all__ = ["FENCED", "Edit", "Update", "apply", "asks_for_gap", "edit", "edit_of", "fim", "update_of"]
