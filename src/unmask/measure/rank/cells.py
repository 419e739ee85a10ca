"""Numbers and dates as people type them. A cell with two readings is settled by its neighbours, or refused."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

_MISSING = {
    "",
    "-",
    "--",
    "\u2013",
    "\u2014",
    "?",
    "n/a",
    "#n/a",
    "na",
    "n.a.",
    "nan",
    "none",
    "null",
    "unknown",
    "\\n",
}
_AMOUNT = re.compile(
    r"(?P<before>>=?|\u2265|over|more than|at least|<=?|\u2264|under|up to|~|\u2248|about|\+)? ?"
    r"(?P<digits>[.,]?\d(?:[\d.,]|[ '\u2019](?=\d{3}(?!\d)))*)(?P<exponent>e[+-]?\d{1,2})?"
    r"(?P<after>\+)? ?(?P<unit>[a-z][a-z /]*)?\.?"
)
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SECONDS = dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0) | {"ms": 1e-3, "milliseconds": 1e-3}
_RATE = re.compile(r"tps|(t|tok|toks|token|tokens) ?(/|per) ?(s|sec|second)")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([./ -])(\d{1,2})\2(\d{4}|\d\d)")
_SPELT = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%Y %b %d")
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_SPREADSHEET_EPOCH = datetime.date(1899, 12, 30)


class CellError(ValueError):
    """What is wrong with the cell, and what to write instead."""


@dataclass(frozen=True)
class Amount:
    value: float
    bound: str = ""  # ">" or "<" if it is only that


def plain(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).removeprefix("'")


def is_missing(cell: str) -> bool:
    return plain(cell) in _MISSING


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that these cells show to be decimal."""
    numbers = (found["digits"] for cell in cells if (found := _AMOUNT.fullmatch(plain(cell))))
    return {mark for digits in numbers if (mark := _evident_mark(digits))}


def seconds(cell: str, marks: set[str], unit: str = "s") -> Amount:
    amount, unit = _amount(cell, marks, unit)
    if unit not in _SECONDS:
        raise CellError("is not a time; write seconds, like 0.64")
    return Amount(amount.value * _SECONDS[unit], amount.bound)


def rate(cell: str, marks: set[str]) -> Amount:
    # Even beside "0,64", a rate of "2,086" was more likely pasted from an English page than meant as two.
    amount, unit = _amount(cell, marks | {"."} if "," in cell else marks, "tps")
    if not _RATE.fullmatch(unit):
        raise CellError("is not a rate; write tokens a second, like 802")
    return amount


def day_orders(cells: Iterable[str]) -> set[str]:
    """Which of "day" and "month" these cells show to come first."""
    pairs = [(int(found[1]), int(found[3])) for cell in cells if (found := _DAY_AND_MONTH.fullmatch(_day_only(cell)))]
    return {"day" if first > 12 else "month" for first, second in pairs if max(first, second) > 12}


def date(cell: str, orders: set[str]) -> str:
    """In ISO form, and no more exact than it was given."""
    text = _day_only(cell)
    with contextlib.suppress(ValueError):
        if found := _DAY_AND_MONTH.fullmatch(text):
            first = int(found[1])
            second = int(found[3])
            year = int(found[4]) + 2000 * (len(found[4]) == 2)
            order = day_orders([cell]) or ({"day"} if found[2] == "." or first == second else orders)
            if len(order) == 1:
                return datetime.date(year, *((second, first) if order == {"day"} else (first, second))).isoformat()
        elif re.fullmatch(r"[45]\d{4}(\.\d+)?", text):
            return (_SPREADSHEET_EPOCH + datetime.timedelta(int(text[:5]))).isoformat()
        elif re.fullmatch(r"20\d\d", text):
            return text
        elif re.fullmatch(r"\d{8}", text):
            return datetime.date.fromisoformat(text).isoformat()
    if found and 0 < min(int(found[1]), int(found[3])) <= max(int(found[1]), int(found[3])) <= 12:
        raise CellError("may have the day or the month first; write it like 2025-04-18")
    words = [word[:3] if word.isalpha() else word for word in re.findall(r"\d+|[a-z]+", text)]
    spelt = " ".join(word for word in words if word not in ("st", "nd", "rd", "th", "of", *_WEEKDAYS))
    for forms, length in ((_SPELT, 10), (("%Y %m", "%b %Y"), 7)):
        for form in forms:
            with contextlib.suppress(ValueError):
                return datetime.datetime.strptime(spelt, form).date().isoformat()[:length]
    raise CellError("is not a date; write it like 2025-04-18")


def _day_only(cell: str) -> str:
    return re.sub(r"(,? |t)\d{1,2}:\d\d.*", "", plain(cell))


def _amount(cell: str, marks: set[str], unit: str) -> tuple[Amount, str]:
    found = _AMOUNT.fullmatch(plain(cell))
    if not found:
        raise CellError("is not a positive number; leave the cell empty if the figure is unknown")
    digits = found["digits"]
    mark = _evident_mark(digits)
    if _MAY_BE_THOUSANDS.fullmatch(digits):
        if len(marks) != 1:
            whole = digits[:-4]
            part = digits[-3:]
            raise CellError(f"may mean {whole}{part} or {whole}.{part}0; write one of those")
        (mark,) = marks
    whole, _, part = digits.partition(mark) if mark else (digits, "", "")
    if not re.fullmatch(r"\d*|\d{1,3}(\D\d{3})+", whole) or not re.fullmatch(r"\d*", part):
        raise CellError("has separators in odd places; write the number without thousands separators")
    value = float(f"{''.join(filter(str.isdigit, whole)) or 0}.{part}{found['exponent'] or ''}")
    if not 1e-6 <= value <= 1e9:
        raise CellError("is not a possible figure; leave the cell empty if the figure is unknown")
    before = found["before"] or ""
    bound = ""
    if found["after"] or before.startswith((">", "\u2265", "over", "more", "at")):
        bound = ">"
    elif before.startswith(("<", "\u2264", "u")):
        bound = "<"
    return Amount(value, bound), (found["unit"] or unit).strip()


def _evident_mark(digits: str) -> str | None:
    marks = re.findall(r"[.,]", digits)
    if not marks or _MAY_BE_THOUSANDS.fullmatch(digits):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else {".": ",", ",": "."}[marks[-1]]
