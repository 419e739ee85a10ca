"""What a comment's words suggest. They settle only the plainest cases: the rest is told by where it stands."""

import re

_OPENING = r"(?:\{? ?/\*+|//+|<!--|\(\*|\{-|\{#|<%#|<#|\#+|--(?:\[\[)?|;+|%+|\"\"\"|'''|['\"!] |::|rem\b)"
_CLOSING = r"(?:\*+/ ?\}?|-->|\*\)|-\}|#\}|%>|#>|\]\]|\"\"\"|''')"
_DOTS = r"(?:\.{3,}|…)"
_COMMENT = re.compile(rf"(?:(?:pass|{_DOTS}) +(?=#))?{_OPENING} ?(.*?) ?{_CLOSING}?", re.IGNORECASE)
_ASIDE = re.compile(rf"[*_]?([(\[<][\w .,'…-]*[)\]>])[*_]?|({_DOTS} [a-z (),]+{_DOTS}?|{_DOTS}existing code{_DOTS})")
_DOTS_ALONE = re.compile(rf"[(\[]?{_DOTS}[)\]]?,?|\"{_DOTS}\"(?:: ?\"[^\"]*\")?,?")
_OPENS_WITH_DOTS = re.compile(rf"[(\[]?{_DOTS}")
_STOCK = re.compile(
    r"\W*(?:keep |all |the |your )*(?:rest of\b.*|(?:existing|other|remaining|previous|original|unchanged) "
    rf"(?:(?:\w+ )?(?:code|logic|content|implementation|body|imports|methods|functions)\b.*|.*{_DOTS}\W*))",
    re.IGNORECASE,
)
_POINTS_ELSEWHERE = re.compile(
    rf"{_DOTS}|\b(?:here|above|below|follows?|code|file|class|body|logic|implementation|functions?|methods?)\W*$",
    re.IGNORECASE,
)
_SAYS_KEPT = re.compile(
    r"\b(?:un(?:changed|touched|modified)|omitted|elided|snip\w*|brevity|not shown|same as"
    r"|as (?:before|above|is|it is|it was|they were|they are)|as-is"
    r"|(?:remains?|stays?|is|are) (?:exactly )?the same|no (?:\w+ )?changes?)\b",
    re.IGNORECASE,
)
_HINTS_KEPT = re.compile(
    r"\b(?:existing|same|rest|remain\w*|stays?|others?|previous\w*|original|earlier|before|above|below|keep|kept"
    rf"|etc|here|more|continues?|everything|skip\w*)\b|{_DOTS}|^[(\[].*[)\]]$",
    re.IGNORECASE,
)
_SAYS_REMOVED = re.compile(r"\b(?:removed|deleted|dropped|gone)\b(?! for (?:brevity|clarity|space))", re.IGNORECASE)
_REASON = re.compile(
    r"[;\u2014]| - |\b(?:use[sd]?|instead|replaced|favou?r|because|since|as|now|see"
    r"|moved|merged|by|keep|rest|others?|no longer)\b",
    re.IGNORECASE,
)
_PART_OF_A_NAME = re.compile(r"\b(?:calls?|usages?|imports?|param\w*|arg\w*|from|in|inside|of)\b", re.IGNORECASE)
_SAYS_EMPTY = re.compile(
    r"\b(?:todo|fixme|no-?op|nothing|intentionally|empty|ignored?|not needed|unused)\b", re.IGNORECASE
)
_TERSE_HINT = re.compile(
    r"\W*(?:the |all |your )?(?:existing|other|previous|original|remaining|earlier|same|rest|everything)\b"
    r"(?:\W+\w+){0,4}\W*"
    r"|\W*(?:\w+\W+){1,4}(?:here|above|below|etc|stays?|remains?)\W*",
    re.IGNORECASE,
)
_ASKS_REMOVAL = re.compile(r"\W*(?:remove|delete|drop)\b", re.IGNORECASE)
_POINTS_AT_CODE = re.compile(
    r"(?:#|//|/\*|<!--)\W*(?:(?:remove|delete)d?\W*$|(?:remove|delete) (?:this|these|the following)\b)", re.IGNORECASE
)
_INLINE_MARKER = re.compile(
    rf"(.*?(?:[{{(\[:]|\w\"?>)) ?({_DOTS}|/\*[^*]*\*/|<!--.*-->|{_DOTS} +#.*)"
    r" ?((?:[)\]}]|</[\w.]+>)[)\]};, ]*)?"
)
_ABRIDGES = re.compile(rf"[(\[{{,>] ?{_DOTS} ?[)\]}},<]|{_DOTS} ?(?:existing|other|rest of) |/\* ?{_DOTS}")
_LITERAL = re.compile(r"\"[^\"]*\"|'[^']*'|`[^`]*`|\w\[.*\]|(?:^| )(?:#|//) .*")  # or a subscript, or a comment
_FILE_NAME = re.compile(r"(?:(?:file(?:name|path)?|in):? )?[\w./\\-]+\.[a-z]{1,5}:?", re.IGNORECASE)
_LONGEST = 200


def wording(text: str) -> str | None:
    """The words of a line that is a comment, or an aside in brackets that speaks of what is left out."""
    if len(text) > _LONGEST:
        return None
    text = " ".join(text.split())
    if re.match(r"#[\w\[!]|--\w|;[^\s;]", text) and not text.startswith("#existing"):  # a directive, or a selector
        return None
    if found := _COMMENT.fullmatch(text):
        is_docstring = text.startswith(('"""', "'''"))
        return found[1] if not is_docstring or is_marker_wording(found[1]) else None
    aside = _ASIDE.fullmatch(text)
    words = aside and (aside[1] or aside[2])
    return words if words and (says_kept(words) or is_marker_wording(words)) and " " in words else None


def is_dots(text: str) -> bool:
    return bool(_DOTS_ALONE.fullmatch(text))


def is_marker_wording(words: str) -> bool:
    """Nobody writes these words to explain code."""
    return bool(_OPENS_WITH_DOTS.match(words) or _STOCK.fullmatch(words))


def may_explain(words: str) -> bool:
    """A sentence that only opens as markers do, such as "The rest of a long stay is cheaper"."""
    return len(words.split()) > 4 and not _POINTS_ELSEWHERE.search(words) and not says_kept(words)


def says_kept(words: str) -> bool:
    return bool(_SAYS_KEPT.search(words))


def hints_kept(words: str) -> bool:
    return says_kept(words) or bool(_HINTS_KEPT.search(words))


def is_terse_hint(words: str) -> bool:
    """Such as "other imports", or "the routes go here"."""
    return bool(_TERSE_HINT.fullmatch(words)) and not re.search(r"\b(?:new|add\w*)\b", words, re.IGNORECASE)


def says_empty(words: str) -> bool:
    """Whether it may be all that is meant to be left of a block."""
    return bool(_SAYS_EMPTY.search(words))


def removed_words(words: str) -> frozenset[str]:
    """Those that may name what was removed. In "removed the call to f", f itself stays."""
    claim = _REASON.split(words, maxsplit=1)[0]
    return frozenset(() if _PART_OF_A_NAME.search(claim) else re.findall(r"\w+", claim.lower()))


def says_removed(words: str) -> bool:
    return bool(_SAYS_REMOVED.search(words))


def asks_removal(words: str) -> bool:
    return bool(_ASKS_REMOVAL.match(words))


def points_at_code_to_remove(text: str) -> bool:
    return len(text) <= _LONGEST and bool(_POINTS_AT_CODE.search(text))


def is_file_name(words: str) -> bool:
    return bool(_FILE_NAME.fullmatch(words))


def abridges(text: str) -> bool:
    """Whether dots stand for a part of the line, as in `f(a, ...)`."""
    return len(text) <= _LONGEST and bool(_ABRIDGES.search(_LITERAL.sub("", text)))


def around_inline_marker(text: str) -> tuple[str, str] | None:
    """What stands before and after the marker in `f() { /* ... */ }`."""
    found = _INLINE_MARKER.fullmatch(text) if len(text) <= _LONGEST else None
    if not found:
        return None
    before, marker, after = found.groups("")
    words = wording(marker) or ""
    if (is_dots(marker) or is_marker_wording(words) or says_kept(words)) and bool(after) != before.endswith(":"):
        return before, after
    return None
