"""Mercury's settings for each kind of editing."""

from collections.abc import Mapping
from typing import Any

from unmask.request import Settings

FIM = {"max_tokens": 512, "temperature": 0.0, "presence_penalty": 1.5, "stop": ["\n\n", "\n \n"]}
EDIT = {"max_tokens": 1024, "temperature": 0.2, "presence_penalty": 1.0}


def with_defaults(settings: Settings, defaults: Mapping[str, Any]) -> Settings:
    return settings.model_copy(update={k: v for k, v in defaults.items() if k not in settings.model_fields_set})


def without_spoilers(settings: Settings, *others: str) -> tuple[Settings, list[str]]:
    """Takes out what would keep code from coming back whole, with a warning for each."""
    spoilers = ("stop", "ignore_eos", "echo", "response_format", "structured_outputs", "tools", "tool_choice", *others)
    idle = {name: Settings.model_fields[name].default for name in spoilers}
    asked = [name for name, value in idle.items() if getattr(settings, name) != value]
    return settings.model_copy(update=idle), [f"{name} is not applied: the code comes back whole." for name in asked]
