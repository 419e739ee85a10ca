"""A conversation to be answered. Every chat protocol turns its request into a `ChatRequest`."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictFloat, StrictInt, field_validator, model_validator

from unmask.request.fields import Fields, Json, Schema, Text, at_most
from unmask.request.settings import Settings
from unmask.request.tools import CUSTOM_INPUT

MAX_CALLS = 256  # in one message
MAX_IMAGES = 16
MAX_MESSAGES = 16384

# What the server gives a chat template. So are the tokenizer's names for its tokens, which end in `_token`.
_RESERVED = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now", "self"}


class CalledFunction(Fields):
    name: Text
    arguments: Text | Schema = "{}"


class EarlierCall(Fields):
    id: Text = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, data: Any) -> Any:
        match data:
            case {"custom": {"name": name, "input": text}}:
                return data | {"function": {"name": name, "arguments": {CUSTOM_INPUT: text}}}
        return data


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Text = ""
    reasoning_content: Text = ""
    images: list[tuple[int, str]] = Field(default=[])  # each one's offset in `content`, and its URL
    tool_calls: list[EarlierCall] = Field(default=[], max_length=MAX_CALLS, fail_fast=True)
    tool_call_id: Text = ""
    name: Text = ""

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = data | {"images": []}
        content = data.get("content")
        if isinstance(content, list):
            data |= _join_parts(content)
        elif data.get("role") in ("tool", "function") and not isinstance(content, str):
            data["content"] = json.dumps(content, ensure_ascii=False, default=str)
        if data.get("refusal") and not content:
            data["content"] = data["refusal"]
        if isinstance(data.get("reasoning"), str) and not data.get("reasoning_content"):
            data["reasoning_content"] = data["reasoning"]
        if data.get("function_call") and not data.get("tool_calls"):
            data["tool_calls"] = [{"function": data["function_call"]}]
        return data

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("a message needs content")
        return self


class ChatRequest(Settings):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    verbosity: Literal["low", "medium", "high"] = "medium"
    chat_template_kwargs: Annotated[dict[str, StrictBool | StrictInt | StrictFloat | Text | None], at_most(64)] = Field(
        default={}
    )

    @model_validator(mode="before")
    @classmethod
    def _with_thinking_switch(cls, data: Any) -> Any:
        """Qwen's `enable_thinking` and DeepSeek's `thinking` are the template's switch."""
        match data:
            case {"enable_thinking": bool(enabled)}:
                name = "enable_thinking"
            case {"thinking": {"type": str(kind)}}:
                name = "thinking"
                enabled = kind != "disabled"
            case _:
                return data
        rest = {key: value for key, value in data.items() if key != name}
        variables = rest.get("chat_template_kwargs") or {}
        if isinstance(variables, dict):
            rest["chat_template_kwargs"] = {"enable_thinking": enabled} | variables
        return rest

    @field_validator("chat_template_kwargs")
    @classmethod
    def _not_the_servers(cls, variables: Json) -> Json:
        for name in variables:
            if name in _RESERVED or name.endswith("_token"):
                raise ValueError(f"{name:.60} is set by the server")
        if not isinstance(variables.get("enable_thinking"), bool | None):
            raise ValueError("enable_thinking must be true or false")
        return {name: value for name, value in variables.items() if value is not None}

    @field_validator("messages")
    @classmethod
    def _few_images(cls, messages: list[Message]) -> list[Message]:
        if sum(len(message.images) for message in messages) > MAX_IMAGES:
            raise ValueError(f"there may be at most {MAX_IMAGES} images")
        return messages


def _join_parts(parts: list[Any]) -> Json:
    texts: list[str] = []
    thoughts: list[str] = []
    images = []
    length = 0
    for part in parts:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
                texts.append("\n" * bool(texts) + text)
                length += len(texts[-1])
            case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
                images.append((length, url))
            case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
                thoughts.append(text)
            case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
                pass  # another model's thoughts, in a form that only it can read
            case {"type": str(kind)} if kind not in ("text", "image_url"):
                raise ValueError(f"a part of type {kind!r:.60} cannot be read; send text, or an image by its data URL")
            case _:
                raise ValueError("each part of its content must be a text or an image_url")
    joined: Json = {"content": "".join(texts), "images": images}
    return joined | {"reasoning_content": "\n".join(thoughts)} if thoughts else joined
