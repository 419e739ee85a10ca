"""A few models worth trying, under short names. They are listed in `catalogue.toml`."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    short_name: str
    source: str
    gigabytes: dict[str, float]
    good_for: str
    has_run: bool = False
    drafter: dict[str, str] = field(default_factory=dict)  # the option that names its published one

    def weights_within(self, memory: int) -> str | None:
        """As at a start: the first type that leaves a quarter of the memory free, or else the smallest if it fits."""
        sizes = {weights: size * 2**30 for weights, size in self.gigabytes.items()}
        roomy = next((weights for weights, size in sizes.items() if size * 4 / 3 <= memory), None)
        smallest = min(sizes, key=sizes.__getitem__)
        return roomy or (smallest if sizes[smallest] <= memory else None)


_LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
CATALOGUE = [Entry(short_name, **fields) for short_name, fields in _LISTED.items()]


def entry_for(name: str) -> Entry | None:
    """By its short name or its hub name."""
    return next((entry for entry in CATALOGUE if name.lower() in (entry.short_name, entry.source.lower())), None)
