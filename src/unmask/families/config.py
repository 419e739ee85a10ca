"""A checkpoint's config.json, read with its values checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from unmask.errors import UnmaskError

_LARGEST_SIZE = 1 << 24
_LARGEST_NUMBER = 1e30  # within float32


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]
    origin: str  # names the file in messages
    spellings: Mapping[str, str] = field(default_factory=dict)  # the file's own names for the usual keys

    @property
    def architecture(self) -> str:
        match self.get("architectures"):
            case [str(name), *_]:
                return name
        return f"{str(self.get('model_type', 'unnamed')).capitalize()}ForCausalLM"

    def spelt(self, **spellings: str) -> Self:
        return replace(self, spellings=spellings)

    def with_defaults(self, **defaults: object) -> Self:
        """What a family's own code assumes where its file is silent."""
        return replace(self, values=self.values | {k: v for k, v in defaults.items() if self.values.get(k) is None})

    def get(self, key: str, default: Any = None) -> Any:
        """The value, with null counting as absent."""
        value = self.values.get(self.spellings.get(key, key))
        return default if value is None else value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < _LARGEST_NUMBER:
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
        key = self.spellings.get(key, key)
        return UnmaskError(
            f"{self.origin} sets {key} to {self.values[key]!r:.80}, which unmask does not implement; "
            "choose a checkpoint without it."
        )

    def wrong(self, key: str, expected: str) -> UnmaskError:
        key = self.spellings.get(key, key)
        found = f"sets {key} to {self.values[key]!r:.80}" if key in self.values else f"has no {key}"
        return UnmaskError(f"{self.origin} {found}, but it must be {expected}; repair the file.")
