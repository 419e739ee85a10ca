"""The items that some endpoint got wrong, with every endpoint's answer beside the others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unmask.measure.rank.entry import RankEntry
from unmask.measure.rank.ranking import conditions
from unmask.measure.results import ItemRecord

_MAX_ITEMS = 100  # of one task
_MAX_CHARACTERS = 2000  # of one answer or prompt


@dataclass(frozen=True)
class ComparedItem:
    title: str
    prompt: str
    records: dict[str, ItemRecord]  # by the endpoint's name

    @property
    def right(self) -> int:
        return sum(record.score == 1 for record in self.records.values())


@dataclass(frozen=True)
class TaskMistakes:
    first: RankEntry
    shown: list[ComparedItem]
    total: int


def mistakes(entries: Sequence[RankEntry]) -> Iterator[TaskMistakes]:
    groups = defaultdict(list)
    for entry in entries:
        if entry.items:
            groups[conditions(entry)].append(entry)
    for group in groups.values():
        by_item: dict[int, dict[str, ItemRecord]] = defaultdict(dict)
        for entry in group:
            for record in entry.items:
                by_item[record.item][entry.model] = record
        compared = [_compared(records) for _, records in sorted(by_item.items())]
        missed = [item for item in compared if item.right < len(item.records)]
        missed.sort(key=lambda item: not item.right)  # where endpoints differ, there is something to decide from
        if missed:
            yield TaskMistakes(group[0], missed[:_MAX_ITEMS], len(missed))


def answer(record: ItemRecord) -> str:
    calls = [f"{call.name}({call.arguments})" for call in record.calls]
    return _shortened("\n\n".join(filter(None, [*record.answers, *calls])))


def _compared(records: dict[str, ItemRecord]) -> ComparedItem:
    record = next(iter(records.values()))
    return ComparedItem(record.id or f"Item {record.item + 1}", _shortened(record.prompt or ""), records)


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]}… ({len(text) - _MAX_CHARACTERS:,} more characters are in the result file)"
