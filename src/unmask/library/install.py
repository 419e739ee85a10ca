"""Opens a model by any of its names, and enters in the library what is pulled or downloaded."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from unmask.backends.native.packed_cache import files_at
from unmask.errors import UnmaskError
from unmask.frontend.runtime import Neighbours, Options, Runtime
from unmask.library import names, records, survey
from unmask.library.catalogue import entry_for
from unmask.library.locating import DRAFTERS, Located, is_on_hub, locate, model_options
from unmask.library.marks import InUse
from unmask.library.records import Record
from unmask.loading import hub, hub_cache
from unmask.loading.converted import open_checkpoint
from unmask.progress import say
from unmask.request import Json


def load(located: Located, options: Options, cache_share: float = 1.0, neighbours: Neighbours | None = None) -> Runtime:
    """Until the runtime is closed, `unmask rm` leaves its files alone."""
    with contextlib.ExitStack() as marks:
        marks.callback(InUse(located.name or hub.name_of(located.source)).close)
        runtime = Runtime(located.source, located.under(options), cache_share, neighbours)
        runtime.checkpoint.name = located.name or runtime.checkpoint.name
        for part in survey.parts_of(runtime):
            marks.callback(InUse(part.name).close)
        runtime.on_close.push(marks.pop_all())
    return runtime


def open_model(model: str | os.PathLike[str], options: Options, revision: str | None = None) -> Runtime:
    """As `--model` does. A model from the hub is in the library from then on."""
    asked = os.fspath(model)
    located = locate(asked, revision)
    earlier = located.record
    if revision or "@" in asked or hub.is_local(asked):
        return load(located, options)
    if not earlier and (entry := entry_for(asked)) and entry.drafter and entry.source.lower() != asked.lower():
        runtime = _load_with_drafter(located, options, entry.drafter)
    else:
        runtime = load(located, options)

    for_this_once = model_options(options).keys() - {"variant"}
    lasting = {name: value for name, value in model_options(runtime.options).items() if name not in for_this_once}
    record = _record_of(runtime, lasting, earlier)
    if earlier and model_options(options):
        record = replace(earlier, parts=record.parts)
    if record != earlier:
        with contextlib.suppress(UnmaskError):  # the library may be read-only
            record.save()
    return runtime


def pull(model: str, options: Options, revision: str | None = None, name: str | None = None) -> Record:
    """Downloads and packs a model and its drafter, and loads them once, to see that they run."""
    known = records.read_all()[0]
    located = _to_pull(model, revision, known)
    name = _checked_name(name, located, options)
    earlier = next((record for record in known if record.name.lower() == name.lower()), None)
    if earlier and _origin(earlier.source) != _origin(located.source):
        raise UnmaskError(f"The library has a {earlier.name} from {earlier.source}; give this one another --name.")
    located = replace(Located.of(earlier) if earlier else located, source=located.source, name=name)

    entry = entry_for(hub.name_of(located.source))
    runtime = _load_with_drafter(located, options, entry.drafter if entry else {})
    with contextlib.closing(runtime):
        record = _record_of(runtime, model_options(runtime.options), earlier)
    record.save()
    if earlier and earlier.source != record.source:
        _drop_packed(earlier, known)
    return record


def _load_with_drafter(located: Located, options: Options, drafter: dict[str, str]) -> Runtime:
    """The catalogue's drafter is for a model that has been given none, and it can do without."""
    if not drafter or DRAFTERS & model_options(located.under(options)).keys():
        return load(located, options)
    try:
        return load(replace(located, own_options=located.own_options | drafter), options)
    except UnmaskError as fault:
        runtime = load(located, options)  # which raises in its turn if the fault is the model's
        say(f"Going on without the drafter, so answers will be slower. {fault}")
        return runtime


def _to_pull(model: str, revision: str | None, known: list[Record]) -> Located:
    """With an absolute path, or the hub's latest commit."""
    located = locate(model, revision)
    if hub.is_local(model):
        record = names.find_by_path(model, known)
        return Located.of(record) if record else Located(names.absolute(model))
    if not is_on_hub(located.source):
        return located
    if not names.NAME.fullmatch(repository := hub.name_of(located.source)) or "/" not in repository:
        raise UnmaskError(f"{model} is neither a path nor a name like owner/model; see `unmask list --catalogue`.")
    is_pinned = bool(revision) or "@" in model
    try:
        commit = hub.current_commit(located.source if is_pinned else repository)
    except UnmaskError as fault:
        if not hub.cached_files(located.source):
            raise
        say(f"Using what has been downloaded before. {fault}")
        return located
    return replace(located, source=f"{repository}@{commit}")


def _checked_name(name: str | None, located: Located, options: Options) -> str:
    if name is None and hub.is_local(located.source):
        return located.name or open_checkpoint(located.source, options.variant).name
    if name is None:
        return located.name or hub.name_of(located.source)
    if not names.NAME.fullmatch(name):
        raise UnmaskError(f"{name!r} cannot be a model's name; use letters, digits, dots and hyphens, as in my-model.")
    return name


def _record_of(runtime: Runtime, options: Json, earlier: Record | None) -> Record:
    """An earlier revision's or drafter's files stay listed, so that `rm` finds them."""
    parts = {part.place: part for part in (*(earlier.parts if earlier else ()), *survey.parts_of(runtime))}
    weight_files = [file.path.absolute() for file in runtime.checkpoint.files]
    source = runtime.source
    if is_on_hub(source):
        source = f"{hub.name_of(source)}@{hub_cache.commit_of(weight_files[0])}"
    paths = {name: names.absolute(options[name]) for name in DRAFTERS & options.keys() if hub.is_local(options[name])}
    return Record(
        card=survey.card_of(runtime),
        source=source,
        options=options | paths,
        weight_files=[str(file) for file in weight_files],
        parts=list(parts.values()),
    )


def _drop_packed(outdated: Record, known: list[Record]) -> None:
    """Packed weights are a cache, and nothing reads an outdated revision's."""
    others = {part.place for record in known if record is not outdated for part in record.parts}
    for part in outdated.parts:
        if outdated.weight_files[0] in part.downloaded and part.place not in others:
            for file in files_at(Path(part.place)):
                with contextlib.suppress(OSError):
                    file.unlink()


def _origin(source: str) -> str:
    return hub.name_of(source).lower() if is_on_hub(source) else source
