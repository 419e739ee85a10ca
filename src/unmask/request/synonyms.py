"""Other servers' ways of asking for a setting, rewritten as ours before the request is checked."""

from typing import Any

from unmask.errors import RequestError
from unmask.request.fields import Json
from unmask.request.tools import only_allowed

_RENAMED = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}  # llama.cpp's
_FORMATS = {
    "guided_json": "json",  # vLLM's
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",  # llama.cpp's
    "grammar": "grammar",
}


def with_our_names(given: Json) -> Json:
    data = {name: value for name, value in given.items() if value is not None}
    for theirs, ours in _RENAMED.items():
        if theirs in data:
            data.setdefault(ours, data.pop(theirs))
    for name in ("max_tokens", "max_completion_tokens"):
        if data.get(name) == -1:
            del data[name]
    _move_formats(data)
    _move_reasoning(data)
    _move_tools(data)
    return data


def _move_formats(data: Json) -> None:
    given = {theirs: data.pop(theirs) for theirs in _FORMATS if theirs in data}
    given = {theirs: value for theirs, value in given.items() if (theirs, value) != ("grammar", "")}
    if not given:
        return
    moved = {_FORMATS[theirs]: value for theirs, value in given.items()}
    if data.get("structured_outputs") or len(moved) < len(given):
        first, second, *_ = [*given, "structured_outputs"]
        raise RequestError(f"{first} and {second} each set the format, and both are given.", first)
    data["structured_outputs"] = moved


def _move_reasoning(data: Json) -> None:
    """OpenAI's and OpenRouter's `reasoning`."""
    reasoning: Any = data.pop("reasoning", {})
    if not isinstance(reasoning, dict):
        raise RequestError('reasoning must be an object, such as {"effort": "low"}.', "reasoning")
    if reasoning.get("effort") is not None:
        data.setdefault("reasoning_effort", reasoning["effort"])
    if reasoning.get("max_tokens") is not None:
        data.setdefault("thinking_token_budget", reasoning["max_tokens"])
    if reasoning.get("exclude") is True:
        data.setdefault("include_reasoning", False)
    if reasoning.get("enabled") is False:
        data.setdefault("reasoning_effort", "instant")
    elif reasoning.get("enabled") or reasoning.get("max_tokens"):
        data.setdefault("reasoning_effort", "medium")


def _move_tools(data: Json) -> None:
    choice = data.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        data |= only_allowed(data.get("tools"), choice.get("allowed_tools", choice))
