"""The sampling that a checkpoint's makers recommend, for whatever a request leaves open."""

import contextlib

from unmask.errors import RequestError
from unmask.loading.checkpoint import Checkpoint
from unmask.request import Settings, parse


def with_model_defaults(settings: Settings, checkpoint: Checkpoint, may_penalise: bool) -> Settings:
    diffusion = checkpoint.architecture.diffusion
    if diffusion and diffusion.mask is None:  # it follows a schedule of temperatures
        return settings
    names = {"top_p", "top_k", "min_p"}
    if settings.temperature:  # a route that is greedy by default stays so
        names.add("temperature")
    if may_penalise:
        names.add("repetition_penalty")
    config = checkpoint.optional_json("generation_config.json")
    defaults = {}
    for name in names - settings.model_fields_set:
        if config.get(name) is not None:
            with contextlib.suppress(RequestError):  # a value out of range is no recommendation
                defaults[name] = getattr(parse(Settings, {name: config[name]}), name)
    return settings.model_copy(update=defaults)
