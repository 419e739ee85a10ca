"""A checkpoint's config.json, read with its values checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationError

from unmask.errors import UnmaskError

_LARGEST_SIZE = 1 << 24
_LARGEST_NUMBER = 1e30  # within float32


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]
    origin: str  # names the file in messages
    spellings: Mapping[str, str] = field(default_factory=dict)  # the file's own names for the usual keys
    asked: set[str] = field(default_factory=set, compare=False)  # of this, its copies and its sections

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

    def overridden(self, **values: object) -> Self:
        return replace(self, values=self.values | values)

    def get(self, key: str, default: Any = None) -> Any:
        """The value, with null counting as absent."""
        self.asked.add(key)
        value = self.values.get(self.spellings.get(key, key))
        return default if value is None else value

    def checked(self, key: str, default: Any, kind: Any, expected: str) -> Any:
        """The value, which must be of a type that pydantic knows. `expected` says the same to the user."""
        try:
            return TypeAdapter(kind).validate_python(self.get(key, default), strict=True)
        except ValidationError:
            raise self.wrong(key, expected) from None

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        kind = Annotated[int, Field(ge=least, le=most)]
        return self.checked(key, default, kind, f"a whole number from {least} to {most}")

    def number(self, key: str, default: float | None = None) -> float:
        return self.checked(key, default, Annotated[float, Field(gt=0, lt=_LARGEST_NUMBER)], "a positive number")

    def section(self, key: str) -> "Config":
        return Config(self.checked(key, {}, dict[str, Any], "an object"), self.origin, asked=self.asked)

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
        return UnmaskError(f"{self.origin} {found}, but it must be {expected}.")
