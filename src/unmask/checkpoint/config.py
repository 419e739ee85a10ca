"""A checkpoint's config.json, read with its values checked."""

import math
from dataclasses import dataclass
from typing import Any

from unmask.errors import UnmaskError

_LARGEST_SIZE = 1 << 24


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]
    origin: str  # names the file in messages

    def get(self, key: str, default: Any = None) -> Any:
        """The value, with null counting as absent."""
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= _LARGEST_SIZE:
            raise self.wrong(key, f"a whole number from 1 to {_LARGEST_SIZE}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.wrong(key, "a positive number")
        return float(value)

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return Config(value, self.origin)

    def expect(self, key: str, *implemented: object) -> None:
        """Refuses an option that would change the maths in a way that is not implemented."""
        if self.get(key, implemented[0]) not in implemented:
            raise self.unsupported(key)

    def unsupported(self, key: str) -> UnmaskError:
        return UnmaskError(
            f"{self.origin} sets {key} to {self.values[key]!r:.80}, which unmask does not implement; "
            "choose a checkpoint without it."
        )

    def wrong(self, key: str, expected: str) -> UnmaskError:
        found = f"sets {key} to {self.values[key]!r:.80}" if key in self.values else f"has no {key}"
        return UnmaskError(f"{self.origin} {found}, but it must be {expected}; repair the file.")
