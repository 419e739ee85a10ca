"""From a name to a model's source, and the options that it was pulled with."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.frontend.runtime import Options
from unmask.library import names, records
from unmask.library.records import Record
from unmask.loading import hub
from unmask.loading.converted import find_converted
from unmask.request import Json, parse

DRAFTERS = {"draft_model", "denoiser"}
# The other options describe the machine, and hold for all of a server's models.
MODEL_OPTIONS = {"variant", "weights", "context", "decoding", *DRAFTERS}


@dataclass(frozen=True)
class Located:
    source: str
    name: str | None = None  # the library's, which may differ from the checkpoint's own
    own_options: Json = field(default_factory=dict)
    record: Record | None = None

    @classmethod
    def of(cls, record: Record) -> "Located":
        return cls(record.source, record.name, record.options, record)

    def under(self, options: Options) -> Options:
        """Its own options, except where these say otherwise."""
        given = model_options(options)
        replaced = DRAFTERS if DRAFTERS & given.keys() else set()
        own = {name: value for name, value in self.own_options.items() if name not in replaced}
        return parse(Options, options.model_dump(exclude_unset=True) | own | given)


def locate(asked: str, revision: str | None = None) -> Located:
    """A path; else a model of the library; else one of the catalogue; else one on the hub."""
    if hub.is_local(asked):
        located = Located(asked)
    elif record := names.find(asked, records.read_all()[0]):
        located = Located.of(record)
    else:
        located = Located(names.in_full(asked))
    if revision is None:
        return located
    if not is_on_hub(located.source):
        raise UnmaskError(f"{asked} is not a model on the hub, so it has no revisions; leave the revision out.")
    return replace(located, source=f"{hub.name_of(located.source)}@{revision}")


def model_options(options: Options) -> Json:
    """Those that were chosen for the model itself."""
    return options.model_dump(mode="json", include=MODEL_OPTIONS, exclude_defaults=True)


def is_on_hub(source: str) -> bool:
    return not (hub.is_local(source) or Path(source).is_absolute() or find_converted(source))
