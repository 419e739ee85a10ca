"""Text as people really save it."""

import codecs
from typing import BinaryIO

from unmask.errors import UnmaskError


def read_text(file: BinaryIO, name: object, most_bytes: int) -> str:
    """UTF-8, or UTF-16 with its mark. Every kind of line ending becomes a line feed."""
    data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise UnmaskError(f"{name} is larger than {most_bytes >> 20} MB; use a part of it.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnmaskError(f"Line {line} of {name} is not UTF-8; save the file in that encoding.") from error
    if "\0" in text:
        raise UnmaskError(f"{name} is not UTF-8 text; save it in that encoding.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
