"""Follows JSON text as it is written."""

import re

_SIGNIFICANT = re.compile(r'["\\{}\[\]]')


def scan(nesting: str, text: str) -> tuple[str, int | None]:
    """What is open after `text`, and where in it the outermost value ends, if it does.

    `nesting` holds the character that would close each open value, outermost first, and a backslash in an escape.
    """
    escaped = -1
    if nesting.endswith("\\") and text:
        nesting = nesting[:-1]
        escaped = 0
    for found in _SIGNIFICANT.finditer(text):
        at = found.start()
        character = found[0]
        if at == escaped:
            continue
        if nesting.endswith(character):
            nesting = nesting[:-1]
            if not nesting:
                return "", at + 1
        elif not nesting.endswith('"'):
            nesting += {'"': '"', "{": "}", "[": "]"}.get(character, "")
        elif character == "\\":
            escaped = at + 1
    return nesting + "\\" * (escaped == len(text)), None
