"""Images from a request's data URLs. Nothing is ever fetched, and sizes are checked before anything is decoded."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from PIL import Image, ImageOps

from unmask.errors import RequestError

MAX_BYTES = 20 << 20
MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_HEADER = re.compile(r"\s*data:[^,]{0,200};\s*base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


def decode_images(urls: Sequence[str]) -> Iterator[Image.Image]:
    """Upright and in RGB, one at a time: a small file may hold a large picture."""
    for number, url in enumerate(urls, 1):
        yield _decode(_content(url, f"Image {number}"), f"Image {number}")


def _content(url: str, name: str) -> bytes:
    if not (header := _HEADER.match(url)):
        raise RequestError(f"{name} is not a base64 data URL; send it as data:image/png;base64,...", "messages")
    too_large = RequestError(f"{name} is larger than {MAX_BYTES >> 20} MB; send a smaller one.", "messages")
    if len(url) > 2 * MAX_BYTES:
        raise too_large
    text = unquote(url[header.end() :]).translate(_URL_SAFE)
    if len(text) * 3 // 4 > MAX_BYTES:
        raise too_large
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise RequestError(f"{name} is not valid base64; encode it again.", "messages") from error


def _decode(content: bytes, name: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return _as_seen(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise RequestError(f"{name} has more than {MAX_PIXELS:,} pixels; scale it down.", "messages") from error
    except Exception as error:  # Pillow's decoders raise all kinds
        message = f"{name} is broken, or is not a PNG, JPEG, WebP or GIF; save it again as one of those."
        raise RequestError(message, "messages") from error


def _as_seen(image: Image.Image) -> Image.Image:
    """A plain conversion would turn what is transparent black, and 16-bit greys white."""
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda level: level / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
