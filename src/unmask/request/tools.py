"""The tools that a request declares."""

from typing import Any, Literal

from pydantic import Field, model_validator

from unmask.errors import RequestError
from unmask.request.fields import Fields, Json, Schema, Text

CUSTOM_INPUT = "input"  # the model calls a custom tool as a function with this one argument


class Function(Fields):
    name: Text = Field(pattern=r"^[^\x00-\x1f\x7f]{1,256}$")
    description: Text = ""
    parameters: Schema = Field(default={"type": "object", "properties": {}})


class Tool(Fields):
    type: Literal["function", "custom"] = "function"
    function: Function
    lark: Text | None = Field(default=None, max_length=64 << 10)  # the grammar of a custom tool's input

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, data: Any) -> Any:
        match data:
            case {"type": "custom", "custom": dict(custom)}:
                return _function_for(custom)
            case {"type": str(kind)} if kind not in ("function", "custom"):
                raise ValueError(f"the hosted tool {kind!r:.60} is not available on this server")
        return data


class NamedTool(Fields):
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, data: Any) -> Any:
        return {"function": data["custom"]} if isinstance(data, dict) and "custom" in data else data


def only_allowed(tools: Any, allowed: Any) -> Json:
    """The `tools` and `tool_choice` that a choice of type `allowed_tools` comes to."""
    if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list) or not isinstance(tools, list):
        raise RequestError("A tool_choice of allowed_tools needs a list of the declared tools.", "tool_choice")
    names = {_name_of(tool) for tool in allowed["tools"]}
    if unknown := names - {_name_of(tool) for tool in tools}:
        raise RequestError(f"tool_choice allows {unknown.pop()!r:.100}, which is not among the tools.", "tool_choice")
    return {"tools": [tool for tool in tools if _name_of(tool) in names], "tool_choice": allowed.get("mode", "auto")}


def _name_of(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _function_for(custom: Json) -> Json:
    form = custom.get("format") or {"type": "text"}
    text: Json = {"type": "string"}
    lark: str | None = None
    match form.get("grammar", form) if isinstance(form, dict) else form:
        case {"syntax": "regex", "definition": str(regex)}:
            text["pattern"] = f"^(?:{regex})$"
        case {"syntax": "lark", "definition": str(definition)}:
            lark = definition
            text["description"] = f"It follows this Lark grammar:\n{lark}"
        case {"type": "text"}:
            pass
        case _:
            raise ValueError("a custom tool's format must be text, or a grammar with a syntax of lark or regex")
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    function = {"name": custom.get("name"), "description": custom.get("description"), "parameters": parameters}
    return {"type": "custom", "function": function, "lark": lark}
