"""What a request may ask for. The Python API and the HTTP routes share these checks."""

from unmask.request.chat import ChatRequest, Message
from unmask.request.completion import CompletionRequest, TextOrTokens
from unmask.request.fields import Fields, Json, Schema, Text, at_most, parse
from unmask.request.formats import ResponseFormat, StructuredOutputs
from unmask.request.settings import CacheSettings, Settings
from unmask.request.tools import Function, NamedTool, Tool

__all__ = [
    "CacheSettings",
    "ChatRequest",
    "CompletionRequest",
    "Fields",
    "Function",
    "Json",
    "Message",
    "NamedTool",
    "ResponseFormat",
    "Schema",
    "Settings",
    "StructuredOutputs",
    "Text",
    "TextOrTokens",
    "Tool",
    "at_most",
    "parse",
]
