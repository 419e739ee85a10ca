"""The files that users name."""

import io
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.text.files import read_text


def read_file(path: Path, most_bytes: int, legacy: str | None = None) -> str:
    """A `legacy` encoding is tried if the file is not Unicode."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UnmaskError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    try:
        return read_text(io.BytesIO(data), path, most_bytes)
    except UnmaskError as error:
        if not legacy or not isinstance(error.__cause__, UnicodeDecodeError):
            raise
        return read_text(io.BytesIO(data.decode(legacy, errors="replace").encode()), path, most_bytes)
