"""A schema's regular expressions, and the formats that can be written as one."""

import re

import regex

_MAX_UNROLLED = 20_000
_PIECE = re.compile(r"\\[pPx]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|\{(?P<count>\d+)(?:,\d*)?\}|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ANYTHING = "(?s:.*)"

_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6_WHOLE = f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"
_IPV6_SHORTENED = f"({_GROUP}(:{_GROUP}){{0,6}})?::(({_GROUP}:){{0,6}}({_GROUP}|{_IPV4}))?"
_DAY = "(0[1-9]|[12][0-9])"
_DATE = f"[0-9]{{4}}-((0[13578]|1[02])-({_DAY}|3[01])|(0[469]|11)-({_DAY}|30)|02-{_DAY})"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_AMOUNT = "[0-9]+([.,][0-9]+)?"
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_URI_PART = rf"([A-Za-z0-9._~!$&'()*+,;=:@/?\[\]-]|%{_HEX}{{2}})*"

# Each matches at least every string of its format.
FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[Tt]{_TIME}$",
    "duration": f"^[+-]?P(({_AMOUNT}[YMWD])+|({_AMOUNT}[YMWD])*T({_AMOUNT}[HMS])+)$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "ipv4": f"^{_IPV4}$",
    "ipv6": f"^({_IPV6_WHOLE}|{_IPV6_SHORTENED})$",
    "email": "@",
    "idn-email": "@",
    "hostname": r"^[A-Za-z0-9][A-Za-z0-9-]*(\.[A-Za-z0-9][A-Za-z0-9-]*)*\.?$",
    "uri": f"^{_SCHEME}{_URI_PART}(#{_URI_PART})?$",
    "uri-reference": f"^{_URI_PART}(#{_URI_PART})?$",
    "iri": f"^{_SCHEME}[^ ]*$",
    "iri-reference": "^[^ ]*$",
    "json-pointer": "^(/([^~]|~[01])*)?$",
}
EXACT_FORMATS = frozenset({"time", "duration", "uuid", "ipv4", "email", "idn-email", "iri", "iri-reference"})


def compiled(pattern: str) -> regex.Pattern[str] | None:
    """None if it is malformed, or too large. Unlike `re`, this engine can be given a timeout."""
    if _unrolled_size(pattern) > _MAX_UNROLLED:
        return None
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, ValueError, KeyError, OverflowError):
        return None


def without_assertions(pattern: str) -> str:
    """A pattern that matches at least as much, without the look-arounds and word boundaries that a lexer lacks."""
    kept = []
    depth = 0  # inside a look-around
    for piece in (found[0] for found in _PIECE.finditer(pattern)):
        if depth or piece in _LOOK_AROUND:
            depth += piece.startswith("(") - (piece == ")")
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def as_whole_match(pattern: str) -> str | None:
    """A pattern that matches whole the texts in which this one is found. None if it has an anchor in the middle."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in (found[0] for found in _PIECE.finditer(pattern)):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    for pieces in alternatives:
        pieces[:1] = [] if pieces[:1] == ["^"] else [_ANYTHING, *pieces[:1]]
        pieces[-1:] = [] if pieces[-1:] == ["$"] else [*pieces[-1:], _ANYTHING]
        if "^" in pieces or "$" in pieces:
            return None
    return "|".join(f"(?:{''.join(pieces)})" for pieces in alternatives)


def _unrolled_size(pattern: str) -> int:
    """The engine writes `x{3}` out as `xxx`, so a few nested counts could take all the memory."""
    groups = [0]  # the size so far of each open group
    last = 0  # the size of what a count would repeat
    for piece in _PIECE.finditer(pattern):
        if piece[0].startswith("("):
            groups.append(0)
        elif piece["count"]:
            groups[-1] += last * max(0, int(piece["count"][:9]) - 1)
        else:
            last = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
        if groups[-1] > _MAX_UNROLLED:
            break
    return sum(groups)
