"""The files that users name."""

import io
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.text.files import read_text

_MAX_BYTES = 256 << 20


def read_file(path: Path, legacy: str | None = None) -> str:
    """A `legacy` encoding is tried if the file is not Unicode."""
    try:
        with path.open("rb") as file:
            return read_text(file, path, _MAX_BYTES)
    except OSError as error:
        raise UnmaskError(f"Cannot read {path} ({error.strerror}).") from error
    except UnmaskError as error:
        if not legacy or not isinstance(error.__cause__, UnicodeDecodeError):
            raise
        return read_text(io.BytesIO(error.__cause__.object.decode(legacy, "replace").encode()), path, _MAX_BYTES)
