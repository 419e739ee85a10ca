"""Keeps a gap to whole characters, although a token may hold only some of a character's bytes."""

import codecs
import functools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_MAX_MISSING = 3  # bytes of a character


class Characters:
    def __init__(self, spellings: Sequence[bytes]) -> None:
        """`spellings` has each token's bytes."""
        self._size = len(spellings)
        self._pieces = {token: own for token, own in enumerate(spellings) if _unfinished(own) != b""}
        self._allowed = functools.lru_cache(maxsize=64)(self._find_allowed)

    def is_whole(self, token: int) -> bool:
        return token not in self._pieces

    def allowed_after(self, tokens: Iterable[int], room: int) -> NDArray[np.bool_]:
        """The tokens that may follow those of a gap, if `room` more places are left to finish a character."""
        begun = b"".join(self._pieces.get(token, b"") for token in tokens)
        return self._allowed(_unfinished(begun) or b"", min(room, _MAX_MISSING))

    def _find_allowed(self, begun: bytes, room: int) -> NDArray[np.bool_]:
        allowed = np.full(self._size, not begun)
        for token, spelling in self._pieces.items():
            left = _unfinished(begun + spelling)
            allowed[token] = left is not None and _can_finish(left, room)
        return allowed


def _unfinished(data: bytes) -> bytes | None:
    """The bytes after the last whole character, or None if they are not UTF-8."""
    try:
        return data[codecs.utf_8_decode(data, "strict", False)[1] :]
    except UnicodeDecodeError:
        return None


def _can_finish(begun: bytes, room: int) -> bool:
    """With a byte in each place. After any first byte, one of these two is valid."""
    return any(_unfinished(begun + byte * count) == b"" for byte in (b"\x80", b"\xa0") for count in range(room + 1))
