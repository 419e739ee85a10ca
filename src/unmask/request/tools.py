"""The tools that a request declares."""

from typing import Literal

from pydantic import Field

from unmask.request.fields import Fields, Schema, Text


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: Text = ""
    parameters: Schema = Field(default={"type": "object", "properties": {}})


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    function: Function
