"""Token healing: a text that stops inside a word has its last token written again, as that token or a longer one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unmask.backends.interface import LogitsRequest
from unmask.constraints.grammar import Vocabulary
from unmask.decoding.constraint import Constraint


def extensions_of(token: int, vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """A mask of the tokens that begin with this one's bytes."""
    stump = vocabulary.bytes_of(token)
    return np.array([vocabulary.bytes_of(other).startswith(stump) for other in range(vocabulary.size)])


@dataclass(eq=False)
class Healing(Constraint):
    extensions: NDArray[np.bool_]
    inner: Constraint

    def allows(self, token: int) -> bool:
        return bool(self.extensions[token]) and self.inner.allows(token)

    def after(self, token: int) -> Constraint:
        return self.inner.after(token)

    def apply(self, wanted: LogitsRequest) -> LogitsRequest:
        wanted = self.inner.apply(wanted)
        return wanted._replace(allowed=self.extensions if wanted.allowed is None else self.extensions & wanted.allowed)
