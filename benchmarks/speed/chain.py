"""The `unmask` command, with drafts that never branch: what is left without the tree."""

from unittest import mock

from unmask.cli import main
from unmask.decoding import drafting

if __name__ == "__main__":
    with mock.patch.object(drafting, "MOST_CHILDREN", 1):
        main()
