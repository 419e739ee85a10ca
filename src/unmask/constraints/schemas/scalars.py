"""The grammars of strings and numbers. Patterns and ranges are llguidance's work."""

import json
import math

from llguidance import LLMatcher

from unmask.constraints.lark import Rules
from unmask.constraints.schemas import patterns
from unmask.constraints.schemas.branches import Branch
from unmask.constraints.schemas.validation import CHECKED_FORMATS
from unmask.request import Json

_MAX_LENGTH = 1 << 24
_MAX_BOUND = 2**53 - 1  # llguidance holds a bound as a float
_MIN_BOUND = 1e-9
_MAX_STEP = 10_000

_HEX = "[0-9a-fA-F]"
# A surrogate pair is one character, and half of one is none.
_ESCAPE = rf"u([0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
_CHARACTER = rf'/[^"\\\x00-\x1F]|\\(["\\\/bfnrt]|{_ESCAPE})/'
_INTEGER = "/-?(0|[1-9][0-9]*)/"
_FRACTION = r"/\.[0-9]+/"
_EXPONENT = "/[eE][+-]?[0-9]+/"


class Scalars:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.exact = True

    def text(self, least: int = 0, most: int | None = None) -> str:
        """A terminal for any string of that length."""
        count = "*" if not least and most is None else f"{{{least},{'' if most is None else most}}}"
        return self._rules.terminal(rf'"\"" {self._rules.terminal(_CHARACTER)}{count} "\""')

    def string(self, branch: Branch) -> str | None:
        least = branch.least("minLength")
        most = branch.most("maxLength")
        if most is not None and least > most:
            return None
        if most is not None and most > _MAX_LENGTH:  # no answer is that long
            most = None
        if least > _MAX_LENGTH:
            return None

        formats = set(branch.all("format")) & CHECKED_FORMATS
        regular = [patterns.without_assertions(pattern) for pattern in branch.all("pattern")]
        self.exact &= formats <= patterns.EXACT_FORMATS and regular == branch.all("pattern")
        regular += [patterns.FORMATS[name] for name in sorted(formats) if name in patterns.FORMATS]
        lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
        demands: list[Json] = [*({"pattern": pattern} for pattern in regular), lengths]
        return self._as_much_as_compiles("string", demands) if regular else self.text(least, most)

    def number(self, branch: Branch, whole: bool) -> str | None:
        lower = [(bound, keyword) for keyword in ("minimum", "exclusiveMinimum") for bound in branch.all(keyword)]
        upper = [(bound, keyword) for keyword in ("maximum", "exclusiveMaximum") for bound in branch.all(keyword)]
        if lower and upper and max(lower)[0] > min(upper)[0]:
            return None
        bounds = [self._expressible(keyword, bound) for bound, keyword in (*lower, *upper)]
        steps = [{"multipleOf": step} for step in branch.all("multipleOf") if _MIN_BOUND <= step <= _MAX_STEP]
        self.exact &= len(steps) == len(branch.all("multipleOf"))
        demands = [demand for demand in (*bounds, *steps) if demand]

        if not demands:
            return self._rules.terminal(_INTEGER if whole else f"{_INTEGER} {_FRACTION}? {_EXPONENT}?")
        if whole:
            return self._as_much_as_compiles("integer", demands)
        # A model that is writing 1e-7 must not be stopped at 1, so the exponent is left to validation.
        self.exact &= demands == [{"minimum": 0}]
        return f"{self._as_much_as_compiles('number', demands)} {self._rules.terminal(_EXPONENT)}?"

    def _expressible(self, keyword: str, bound: float) -> Json:
        """The bound, or a looser one."""
        if bound == 0 or _MIN_BOUND <= abs(bound) <= _MAX_BOUND:
            return {keyword: bound}
        self.exact = False
        inclusive = "minimum" if "inimum" in keyword else "maximum"
        if abs(bound) < 1:
            return {inclusive: math.floor(bound) if inclusive == "minimum" else math.ceil(bound)}
        return {inclusive: 0} if (bound > 0) == (inclusive == "minimum") else {}

    def _as_much_as_compiles(self, kind: str, demands: list[Json]) -> str:
        """All the demands together, or else the first that llguidance can follow alone."""
        for chosen in (demands, *([demand] for demand in demands[:4]), [{}]):
            schema = {"type": kind, "allOf": chosen, "x-guidance": {"whitespace_flexible": False}}
            body = f"%json {json.dumps(schema)}"
            # Asking takes a millisecond, and a request's tools repeat the same few ranges.
            if self._rules.has_rule(body) or not LLMatcher.validate_grammar(f"start: {body}"):
                break
            self.exact = False
        return self._rules.rule(body)
