"""Which drafter a model gets, from the user's options and what can be found."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unmask import system
from unmask.backends.beams import BeamSearch
from unmask.backends.choose import WeightType, admit, open_denoiser, open_draft_backend, open_head
from unmask.backends.interface import PAGE, Backend, LogitsRequest, Segment, causal_rows, pages_for
from unmask.backends.pages import PagePool
from unmask.decoding.speculative.denoiser import DenoiserDrafter
from unmask.decoding.speculative.draft_model.drafter import ModelDrafter
from unmask.decoding.speculative.draft_model.fixed import FixedDrafter
from unmask.decoding.speculative.draft_model.sequence import SPARE_SLOTS, DraftModel
from unmask.decoding.speculative.drafter import Drafter
from unmask.decoding.speculative.multi_token import MultiTokenDrafter
from unmask.decoding.speculative.self_draft import SelfDrafter
from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import find_denoiser
from unmask.loading.download import Needs
from unmask.loading.multi_token import HeadWeights, own_head, published_head
from unmask.loading.tokenizer import Tokenizer
from unmask.loading.tuned import default_draft_model, open_draft_model, title_of

DRAFT_WEIGHTS: WeightType = "int4"
_MAX_WINDOW = 2048  # beyond it, a small model spends more on attention than on its weights
_MIN_WINDOW = 4 * PAGE
_CACHE_SHARE = 16  # the draft model's KV cache may take one part in so many of the memory
_IDLE_WINDOWS = 4
_SEARCH_OVERHEAD = 1.2  # the search's own time, beside a pass


@dataclass(frozen=True)
class DraftFiles:
    """If there are both, the denoiser drafts for the draft model."""

    model: Checkpoint | None = None
    denoiser: Path | None = None
    memory: int = 0  # that the draft model or the head needs
    remark: str | None = None  # for the user, if the default one was given up
    head: HeadWeights | None = None


def find_drafter(
    checkpoint: Checkpoint, spare_memory: int, denoiser: str | Path | None, draft_model: str | Path | None
) -> DraftFiles:
    """A named draft model; else the model's own denoiser, its default draft model, or its multi-token head."""
    if draft_model not in (None, "none"):
        if checkpoint.architecture.diffusion:
            raise UnmaskError(f"{checkpoint.name} is a diffusion model, which takes no draft model; name none.")
        if head := published_head(str(draft_model), checkpoint):
            if denoiser not in (None, "none"):
                raise UnmaskError(f"{draft_model} is a multi-token head, which takes no denoiser; name none.")
            return _with_head(head, spare_memory)
        return _with_model(str(draft_model), checkpoint, spare_memory, denoiser)
    own = find_denoiser(checkpoint, denoiser)
    if own or denoiser or draft_model:
        return DraftFiles(denoiser=own)
    default = default_draft_model(checkpoint)
    try:
        if default:
            return _with_model(default, checkpoint, spare_memory, None)
        return _with_head(head, spare_memory) if (head := own_head(checkpoint)) else DraftFiles()
    except UnmaskError as error:
        what = "the draft model" if default else "the multi-token head"
        return DraftFiles(remark=f"Going on without {what}, so answers will be slower. {error}")


def open_drafter(files: DraftFiles, checkpoint: Checkpoint, backend: Backend, tokenizer: Tokenizer) -> Drafter:
    if files.model:
        model = _open_model(files.model, files.denoiser, backend)
        kind = FixedDrafter if isinstance(model.backend, BeamSearch) else ModelDrafter
        return kind(model, title_of(files.model), tokenizer)
    if files.denoiser:
        return DenoiserDrafter(open_denoiser(files.denoiser, checkpoint, backend), str(files.denoiser))
    if files.head:
        return _open_head(files.head, backend)
    nature = checkpoint.architecture.diffusion
    if nature and nature.autoregressive and nature.mask is not None and nature.block:
        return SelfDrafter(nature.mask, nature.block)
    return Drafter()


def _with_head(head: HeadWeights, spare_memory: int) -> DraftFiles:
    memory = 2 * head.weight_count  # in int8, with as much again for its cache
    if memory > spare_memory:
        raise UnmaskError(f"There is no memory for {head.name} beside the model.")
    return DraftFiles(memory=memory, head=head)


def _open_head(weights: HeadWeights, backend: Backend) -> Drafter:
    head = open_head(weights, backend)
    shape = backend.architecture
    state = np.ones((1, shape.hidden), np.float32)
    step = _least_seconds(lambda: head.step(Segment([0], causal_rows([0], 0), []), state, ranked=True))
    return MultiTokenDrafter(head, weights.name, shape.layers - 1, step / _pass_seconds(backend))


def _with_model(source: str | Path, target: Checkpoint, spare_memory: int, denoiser: str | Path | None) -> DraftFiles:
    def needs(architecture: Architecture) -> Needs:
        if architecture.diffusion or architecture.transformers_class:
            raise UnmaskError(f"{source} is a diffusion model; a draft model must be an ordinary one.")
        if architecture.window or architecture.state_elements:  # its search goes back to any token
            raise UnmaskError(f"{source} has sliding windows or recurrent layers; name a draft model without them.")
        if architecture.context - SPARE_SLOTS < _MIN_WINDOW:
            raise UnmaskError(f"{source} has too short a context to draft with; name another draft model.")
        packed = admit(architecture, "native", None, DRAFT_WEIGHTS).packed
        memory = packed + system.memory_bytes() // _CACHE_SHARE
        if memory > spare_memory:
            raise UnmaskError(f"The draft model {source} does not fit in memory beside the model.")
        return Needs(memory, packed)

    model = open_draft_model(source, target, needs)
    return DraftFiles(model, find_denoiser(model, denoiser), needs(model.architecture).memory)


def _open_model(checkpoint: Checkpoint, denoiser: Path | None, target: Backend) -> DraftModel:
    window = min(_MAX_WINDOW, checkpoint.architecture.context - SPARE_SLOTS)
    cache_bytes = system.memory_bytes() // _CACHE_SHARE
    backend = open_draft_backend(checkpoint, DRAFT_WEIGHTS, target, cache_bytes, window + SPARE_SLOTS)
    tokenizer = Tokenizer(checkpoint)
    own = DraftFiles(denoiser=None if isinstance(backend, BeamSearch) else denoiser)  # a beam needs no guesses
    drafter = open_drafter(own, checkpoint, backend, tokenizer)

    def copy_page(source: int, destination: int) -> None:
        backend.copy_page(source, destination)
        drafter.copy_page(source, destination)

    pool = PagePool(backend.page_count, _IDLE_WINDOWS * pages_for(window), copy_page)
    return DraftModel(backend, tokenizer, pool, drafter, window, relative_price(backend, target))


def relative_price(draft: Backend, target: Backend) -> float:
    return _SEARCH_OVERHEAD * _pass_seconds(draft) / _pass_seconds(target)


def _pass_seconds(backend: Backend) -> float:
    """Before any request, so that the first page is free to write to."""
    return _least_seconds(lambda: backend.run([Segment([0], causal_rows([0], 0), [LogitsRequest(0)])]))


def _least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        began = system.work_clock()
        work()
        times.append(system.work_clock() - began)
    return min(times)
