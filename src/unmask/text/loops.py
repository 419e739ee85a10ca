"""Tells an answer that repeats itself. Such text is trivial to draft, so it is neither trained on nor timed."""

_RUN = 6
_DISTINCT_SHARE = 0.7


def loops(text: str) -> bool:
    """True if fewer than 70% of the text's six-word runs are distinct."""
    words = text.split()
    runs = [tuple(words[start : start + _RUN]) for start in range(len(words) - _RUN + 1)]
    return len(set(runs)) < _DISTINCT_SHARE * len(runs)
