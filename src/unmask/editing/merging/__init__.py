"""Merges an abridged update into a file, or refuses it. No model is involved.

`hunks` cuts the update at its markers, and `asides` at the other comments that stand for code. `placing` finds each
hunk in the file by its `anchors`, and `spans` how far it reaches. `skips` and `removals` settle what is deleted,
`splice` writes the result, and `checks` has the last word.
"""

from unmask.editing.merging.asides import Doubt
from unmask.editing.merging.merge import Merge, merge
from unmask.editing.merging.refusals import UnclearUpdateError

__all__ = ["Doubt", "Merge", "UnclearUpdateError", "merge"]
