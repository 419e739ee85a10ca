"""What a loaded model can do, and which files it stands on."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from unmask.backends.native.backend import NativeBackend
from unmask.backends.native.packed_cache import files_at
from unmask.constraints.reasoning import reasoning_for
from unmask.frontend.blanks import can_fill
from unmask.frontend.decisions import can_decide
from unmask.frontend.runtime import Runtime
from unmask.library.records import Card, Part
from unmask.loading import hub, hub_cache
from unmask.loading.checkpoint import Checkpoint


def card_of(runtime: Runtime) -> Card:
    checkpoint = runtime.checkpoint
    files = [file.path.stat() for file in checkpoint.files]
    abilities = {
        "chat": runtime.tokenizer.template.exists,
        "thinking": reasoning_for(runtime.tokenizer, [], effort=None) is not None,
        "images": checkpoint.architecture.takes_images and not isinstance(runtime.backend, NativeBackend),
        "decisions": can_decide(runtime),
        "fill": can_fill(runtime),
    }
    return Card(
        name=checkpoint.name,
        family=str(checkpoint.config.get("model_type") or checkpoint.config.architecture),
        parameters=checkpoint.architecture.weight_count,
        file_bytes=sum(file.st_size for file in files),
        modified_at=int(max(file.st_mtime for file in files)),
        quantisation=checkpoint.quantisation,
        weights=runtime.backend.weights,
        memory=runtime.least_memory,
        context=runtime.context,
        decoding=runtime.decoding,
        decodings=list(runtime.decodings),
        drafter=_drafter_of(runtime),
        abilities=[name for name, has in abilities.items() if has],
        fingerprint=runtime.fingerprint,
        note=checkpoint.repacking_note(runtime.backend.weights),
    )


def parts_of(runtime: Runtime) -> Iterator[Part]:
    yield _part_of(runtime.checkpoint)
    if runtime.drafts.model:
        yield _part_of(runtime.drafts.model)
    if (head := runtime.drafts.head) and head.place != runtime.checkpoint.place:  # it is published apart
        files = [file.path for file in head.files]
        yield _part(str(runtime.options.draft_model), head.place, [*hub.small_files(files[0].parent), *files])
    if (denoiser := runtime.drafts.denoiser) and runtime.options.denoiser:  # else it is bundled, or trained here
        files = [*hub.small_files(denoiser), *denoiser.glob("*.safetensors")] if denoiser.is_dir() else [denoiser]
        yield _part(str(runtime.options.denoiser), denoiser.resolve(), files)


def _part_of(checkpoint: Checkpoint) -> Part:
    small = [] if checkpoint.quantisation else hub.small_files(checkpoint.folder)
    return _part(checkpoint.name, checkpoint.place, [*small, *(file.path for file in checkpoint.files)])


def _part(name: str, place: Path, files: Iterable[Path]) -> Part:
    downloaded = [str(file.absolute()) for file in files if hub_cache.holds(file)]
    return Part(name, str(place), downloaded, [str(file) for file in files_at(place)])


def _drafter_of(runtime: Runtime) -> str | None:
    if runtime.decoding != "verified":
        return None
    if runtime.drafts.model:
        return runtime.drafts.model.name
    if runtime.drafts.denoiser:
        return str(runtime.options.denoiser or "its own denoiser")
    if runtime.drafts.head:
        return str(runtime.options.draft_model or "its own multi-token head")
    return runtime.engine.drafter.description
