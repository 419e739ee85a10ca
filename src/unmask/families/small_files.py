"""All of a checkpoint but its weights, by file name."""

from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.storage import read_json


class SmallFiles:
    """These lie in a folder. A format that keeps everything in one file gives them from there."""

    def __init__(self, place: Path) -> None:
        self.place = place

    def has(self, name: str) -> bool:
        return (self.place / name).exists()

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json(self.place / name) if self.has(name) else {}

    def text(self, name: str) -> str:
        try:
            return (self.place / name).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            problem = "cannot be read" if self.has(name) else "is missing"
            raise UnmaskError(f"{self.describe(name)} {problem}; download or copy it again.") from error

    def added_tokens(self) -> list[dict[str, Any]]:
        """As tokenizer.json lists them."""
        return self.json("tokenizer.json").get("added_tokens", [])

    def describe(self, name: str) -> str:
        """How a message names a file."""
        return str(self.place / name)
