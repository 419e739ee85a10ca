"""The terminals of strings that are written as they are, with no quotes or escapes."""

from llguidance import LLMatcher, regex_to_lark

from unmask.constraints.schemas import patterns
from unmask.constraints.schemas.branches import Branch
from unmask.constraints.schemas.scalars import Scalars
from unmask.constraints.schemas.validation import CHECKED_FORMATS
from unmask.constraints.spelling import ANY_TEXT

_MAX_COUNTED = 4096  # characters. Each count is another state of the lexer, whose masks must be worked out anew


def unescaped(branch: Branch, scalars: Scalars) -> str | None:
    """What a terminal cannot hold is left to validation, and makes `scalars` inexact."""
    least = branch.least("minLength")
    most = branch.most("maxLength")
    if most is not None and least > most:
        return None
    formats = set(branch.all("format")) & CHECKED_FORMATS
    regular = [*branch.all("pattern"), *(patterns.FORMATS[name] for name in sorted(formats & patterns.FORMATS.keys()))]
    terminals = [_matching(patterns.without_assertions(pattern)) for pattern in regular]
    scalars.exact &= formats <= patterns.EXACT_FORMATS and None not in terminals
    scalars.exact &= all(pattern == patterns.without_assertions(pattern) for pattern in regular)
    if max(least, most or 0) > _MAX_COUNTED:
        scalars.exact = False
        least = min(least, 1)
        most = None
    if least or most is not None:
        terminals.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    return " & ".join(filter(None, terminals)) or ANY_TEXT


def _matching(pattern: str) -> str | None:
    if (whole := patterns.as_whole_match(pattern)) is None:
        return None
    terminal = f"/{regex_to_lark(whole, 'dw')}/"
    return None if LLMatcher.validate_grammar(f"start: {terminal}") else terminal
