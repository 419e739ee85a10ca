"""Which decodings a model has, and the decoder for one request."""

from collections.abc import Mapping
from typing import Any, Literal

from unmask.backends.interface import Backend
from unmask.decoding.decoder import Decoder, Task
from unmask.decoding.plain import PlainDecoder
from unmask.decoding.verified import VerifiedDecoder
from unmask.errors import RequestError

Decoding = Literal["auto", "diffusion", "verified", "plain"]
Effort = Literal["instant", "low", "medium", "high"]


def decodings_of(backend: Backend) -> tuple[Decoding, ...]:
    """Fastest first."""
    return ("verified", "plain")


def open_decoder(
    decoding: Decoding, task: Task, backend: Backend, diffusion: Mapping[str, Any] | None, effort: Effort | None
) -> Decoder:
    """`decoding` is one of `decodings_of(backend)`."""
    if diffusion:
        raise RequestError(f"{decoding} decoding takes no diffusion settings; leave them out.", "diffusion")
    return PlainDecoder(task) if decoding == "plain" else VerifiedDecoder(task, backend)
