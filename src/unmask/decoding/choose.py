"""Which decodings a model has, and the decoder for one request."""

from collections.abc import Mapping
from typing import Any, Literal

from unmask.backends.interface import Backend
from unmask.decoding.decoder import Decoder, GenerationParams
from unmask.decoding.diffusion.canvas import canvas_for
from unmask.decoding.diffusion.decoder import DiffusionDecoder
from unmask.decoding.diffusion.renoising import Renoising, RenoisingDecoder
from unmask.decoding.diffusion.settings import parts_for
from unmask.decoding.plain import PlainDecoder
from unmask.decoding.speculative.decoder import VerifiedDecoder
from unmask.decoding.speculative.drafter import Drafter
from unmask.decoding.speculative.self_draft import SelfDrafter, SelfVerifiedDecoder
from unmask.errors import RequestError

Decoding = Literal["auto", "diffusion", "verified", "plain"]
Effort = Literal["instant", "low", "medium", "high"]


def decodings_of(backend: Backend) -> tuple[Decoding, ...]:
    """Fastest first."""
    model = backend.architecture.diffusion
    if model is None:
        return ("verified", "plain")
    return ("verified", "diffusion", "plain") if model.autoregressive else ("diffusion",)


def open_decoder(
    decoding: Decoding,
    params: GenerationParams,
    backend: Backend,
    drafter: Drafter,
    diffusion: Mapping[str, Any] | None,
    effort: Effort | None,
) -> Decoder:
    """`decoding` is one of `decodings_of(backend)`."""
    model = backend.architecture.diffusion
    if decoding == "diffusion":
        assert model is not None
        if params.score_prompt:
            raise RequestError("diffusion decoding cannot score a prompt; leave out echo or logprobs.", "echo")
        if model.mask is None:
            return RenoisingDecoder(
                params, backend.architecture.vocabulary, Renoising.of(backend.architecture, diffusion, effort)
            )
        parts = parts_for(backend.architecture, diffusion, effort)
        return DiffusionDecoder(params, model, parts, canvas_for(model, params.prompt, parts, params.context))
    if diffusion:
        raise RequestError(f"{decoding} decoding takes no diffusion settings; leave them out.", "diffusion")
    if decoding == "plain":
        return PlainDecoder(params)
    if isinstance(drafter, SelfDrafter):
        return SelfVerifiedDecoder(params, backend, drafter)
    return VerifiedDecoder(params, backend, drafter)
