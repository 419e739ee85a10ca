"""A conversation to be answered. Every chat protocol turns its request into a `ChatRequest`."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from unmask.request.fields import Fields, Schema, Text
from unmask.request.settings import Settings

MAX_IMAGES = 16


class CalledFunction(Fields):
    name: Text
    arguments: Text | Schema = "{}"


class EarlierCall(Fields):
    id: Text = ""
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Text = ""
    images: list[tuple[int, str]] = Field(default=[])  # each one's offset in `content`, and its URL
    tool_calls: list[EarlierCall] = Field(default=[], max_length=256, fail_fast=True)
    tool_call_id: Text = ""
    name: Text = ""

    @model_validator(mode="before")
    @classmethod
    def _joined(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if not isinstance(parts := data.get("content"), list):
            return data | {"images": []}
        texts: list[str] = []
        images, length = [], 0
        for part in parts:
            match part:
                case {"type": "text", "text": str(text)}:
                    texts.append("\n" * bool(texts) + text)
                    length += len(texts[-1])
                case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                    images.append((length, url))
                case _:
                    raise ValueError("each part of its content must be a text or an image_url")
        return data | {"content": "".join(texts), "images": images}

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("a message needs content")
        return self


class ChatRequest(Settings):
    messages: list[Message] = Field(min_length=1, max_length=16384, fail_fast=True)

    @field_validator("messages")
    @classmethod
    def _few_images(cls, messages: list[Message]) -> list[Message]:
        if sum(len(message.images) for message in messages) > MAX_IMAGES:
            raise ValueError(f"there may be at most {MAX_IMAGES} images")
        return messages
