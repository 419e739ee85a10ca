"""Ollama's requests, and the same in our own terms."""

import json
import math
import re
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StrictBool, field_validator

from unmask.errors import RequestError
from unmask.request import CacheSettings, ChatRequest, Fields, Json, Schema, Settings, Text, at_most, parse
from unmask.request.chat import MAX_CALLS, MAX_IMAGES, MAX_MESSAGES, EarlierCall
from unmask.server.protocols import unsupported

_SAME = {"temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop"}
_OURS = {"decoding", "diffusion"}
_UNSET_UP_TO = {"num_predict": 0, "repeat_penalty": 0, "seed": -1}  # Ollama's ways of asking for nothing
_RENAMED = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
# How Ollama would load the model, and the parameters of samplers that `unsupported` reports. Neither matters here.
_WITHOUT_EFFECT = (
    "draft_num_predict f16_kv low_vram main_gpu mirostat_eta mirostat_tau num_batch num_ctx num_gpu num_keep "
    "num_thread numa penalize_newline use_mlock use_mmap"
)
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(rf"(\d+\.?\d*|\.\d+)({'|'.join(_UNITS)})", re.ASCII)
_MAX_KEEP_ALIVE_S = 1e9  # more is for ever

Images = Annotated[list[str], Field(max_length=MAX_IMAGES, fail_fast=True)]  # in base64


class OllamaMessage(Fields):
    role: str
    content: Text = ""
    thinking: Text = ""
    images: Images = Field(default=[])
    tool_calls: list[EarlierCall] = Field(default=[], max_length=MAX_CALLS, fail_fast=True)
    tool_name: Text = ""
    tool_call_id: Text = ""

    def ours(self) -> Json:
        pictures = [{"type": "image_url", "image_url": f"data:image/*;base64,{image}"} for image in self.images]
        return {
            "role": self.role.lower(),
            "content": [*pictures, {"type": "text", "text": self.content}],
            "reasoning_content": self.thinking,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }


class OllamaBody(CacheSettings):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = True
    format: Literal["", "json"] | Schema = ""
    options: Annotated[Json, at_most(64)] = Field(default={})
    think: StrictBool | Literal["low", "medium", "high", "max"] | None = None
    keep_alive: float | None = Field(default=None, allow_inf_nan=True)  # in seconds
    logprobs: bool = False
    top_logprobs: int = 0

    @field_validator("keep_alive", mode="before", json_schema_input_type=float | str | None)
    @classmethod
    def _in_seconds(cls, duration: Any) -> float:
        """A number of seconds, or a duration as Go writes it. A negative one is for ever."""
        seconds = _seconds_in(duration) if isinstance(duration, str) else duration
        if isinstance(seconds, bool) or not isinstance(seconds, int | float):
            raise ValueError('it must be a number of seconds, or a duration such as "10m"')
        return seconds if 0 <= seconds < _MAX_KEEP_ALIVE_S else math.inf

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Such a request only loads the model, or unloads it."""

    def warnings(self) -> list[str]:
        known = {*_SAME, *_OURS, *_UNSET_UP_TO, *_WITHOUT_EFFECT.split(), *unsupported.TUNING_THE_SAMPLER}
        unknown = [f"{name:.60} is not applied: there is no such option." for name in self.options if name not in known]
        return [*unsupported.check((self.model_extra or {}) | self.options), *unknown]

    def _settings(self) -> Json:
        settings = {name: value for name, value in self.options.items() if name in _SAME | _OURS}
        for name, unset in _UNSET_UP_TO.items():
            value = self.options.get(name)
            if not (isinstance(value, int | float) and value <= unset):
                settings[_RENAMED.get(name, name)] = value
        if self.format:
            schema = {} if self.format == "json" else {"schema": self.format}
            settings["response_format"] = {"type": "json_object", **schema}
        return settings | self.caching() | {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}

    def _chat(self, messages: list[OllamaMessage], **more: Any) -> ChatRequest:
        effort = {True: "medium", False: "instant"}[self.think] if isinstance(self.think, bool) else self.think
        turns = [message.ours() for message in messages]
        return parse(ChatRequest, self._settings() | {"messages": turns, "reasoning_effort": effort, **more})


class OllamaChatBody(OllamaBody):
    messages: list[OllamaMessage] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Json] = Field(default=[], max_length=256, fail_fast=True)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def chat(self) -> ChatRequest:
        """A last message of the assistant's is continued. Some apps send an empty one, to stand for the answer."""
        *earlier, last = self.messages
        is_begun = bool(earlier) and last.role.lower() == "assistant" and not last.tool_calls
        if is_begun and not last.content:
            return self._chat(earlier, tools=self.tools)
        return self._chat(self.messages, tools=self.tools, continue_final_message=is_begun)


class OllamaGenerateBody(OllamaBody):
    prompt: Text = ""
    suffix: Text = ""
    system: Text = ""
    images: Images = Field(default=[])
    raw: bool = False
    context: list[int] = Field(default=[], fail_fast=True)
    template: Literal[""] = ""

    @field_validator("template", mode="before")
    @classmethod
    def _never_run(cls, template: Any) -> Any:
        if template:
            raise ValueError("a request's template is never run; write the prompt out, and add raw: true")
        return template

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.suffix)

    def chat(self) -> ChatRequest:
        system = [OllamaMessage(role="system", content=self.system)] if self.system else []
        roles = ("user", "assistant")
        earlier = [OllamaMessage(role=roles[at % 2], content=text) for at, text in enumerate(self._earlier_texts())]
        return self._chat([*system, *earlier, OllamaMessage(role="user", content=self.prompt, images=self.images)])

    def completion(self) -> Settings:
        for name in ("system", "context", "images"):
            if getattr(self, name):
                raise RequestError(f"{name} needs a chat template, which this prompt goes without; leave it out.", name)
        return parse(Settings, self._settings())

    def context_after(self, answer: str) -> list[int]:
        """Clients only send it back. It holds bytes, not tokens, so that it means the same to every model."""
        return list(json.dumps([*self._earlier_texts(), self.prompt, answer], ensure_ascii=False).encode())

    def _earlier_texts(self) -> list[str]:
        try:
            texts = json.loads(bytes(self.context or b"[]").decode())
        except (ValueError, RecursionError):
            texts = None
        is_ours = isinstance(texts, list) and len(texts) < MAX_MESSAGES and all(isinstance(text, str) for text in texts)
        if not is_ours or len(texts) % 2:
            raise RequestError("context is not from an answer of this server; leave it out.", "context")
        return texts


def _seconds_in(duration: str) -> float | None:
    unsigned = duration.lstrip("+-")
    if unsigned.isascii() and unsigned.isdigit():
        unsigned += "s"
    if not 0 < len(duration) < 64 or not unsigned or _SPAN.sub("", unsigned):
        return None
    seconds = sum(float(count) * _UNITS[unit] for count, unit in _SPAN.findall(unsigned))
    return -seconds if duration.startswith("-") else seconds
