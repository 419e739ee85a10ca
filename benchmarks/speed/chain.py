"""The `unmask` command, with drafts that never branch: what is left without the tree."""

from unittest import mock

from unmask.cli import main
from unmask.decoding.speculative import tree

if __name__ == "__main__":
    with mock.patch.object(tree, "MAX_CHILDREN", 1):
        main()
