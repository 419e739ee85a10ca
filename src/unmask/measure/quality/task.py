"""A task has items. All are played first and judged afterwards, so that judging slows no timed request."""

import importlib.util
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Generic, Protocol, TypeVar

from unmask.errors import UnmaskError
from unmask.measure.sample import Sample
from unmask.measure.sse import Json

Played = TypeVar("Played")

# 007 and 12e4 are codes, but 1.2E+05 is how a spreadsheet writes a number.
_NUMBER = re.compile(r"-?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?([eE][+-]\d\d?)?", re.ASCII)


class Ask(Protocol):
    async def __call__(self, messages: Sequence[Json], **fields: Any) -> Sample: ...


@dataclass(frozen=True)
class ItemVerdict:
    score: float
    reason: str = ""


class EvalTask(ABC, Generic[Played]):
    name: str
    protocol: str  # how it is asked and scored, in a line
    size: int

    @abstractmethod
    async def play(self, item: int, ask: Ask) -> Played:
        """Given the same answers it must ask the same questions: a resumed run plays them back."""

    @abstractmethod
    def judge(self, played: Mapping[int, Played]) -> dict[int, ItemVerdict]: ...

    def details(self, played: Sequence[Played], tokens: int) -> dict[str, float]:
        return {}

    def item_id(self, item: int) -> str | None:
        return None


def verdict(faults: Sequence[str]) -> ItemVerdict:
    return ItemVerdict(float(not faults), "; ".join(faults))


def as_number(text: str) -> Decimal | None:
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def said(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def require(module: str, extra: str, task: str) -> None:
    if not importlib.util.find_spec(module):
        raise UnmaskError(f"{task} needs {module}; install it with pip install '.[{extra}]' in unmask's folder.")
