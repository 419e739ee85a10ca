"""Requests and replies as they travel: OpenAI's shapes, with `timings` and vLLM's token ids."""

import dataclasses
import json
import time
import uuid
from typing import Any

from pydantic import ConfigDict, Field

from unmask.errors import RequestError
from unmask.reply import Chunk, Reply
from unmask.request import Conversation, Fields, Prompt, Settings

Json = dict[str, Any]

# Fields that are not implemented, each with the values that ask for nothing.
# Ignoring one of these would break what the client was promised ...
_REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "diffusing": (False,),
    "diffusion": ({},),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}
# ... while without one of these the answer is still an answer.
_WARNED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "prediction": (),
    "reasoning_effort": ("none", "instant"),
    "reasoning_summary": (False,),
}


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Settings):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    def model_post_init(self, _: object) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    def warning(self) -> str | None:
        """Names what was asked for but will not be applied. Raises if that would be a broken promise."""

        def asked(table: dict[str, tuple[Any, ...]]) -> list[str]:
            extra = self.model_extra or {}
            return [name for name, idle in table.items() if name in extra and extra[name] not in idle]

        if refused := asked(_REFUSED):
            raise RequestError(f"{refused[0]} is not supported; leave it out.", refused[0], "unsupported_parameter")
        return f"Not supported, and so not applied: {', '.join(warned)}." if (warned := asked(_WARNED)) else None


class ChatBody(Conversation, Body):
    pass


class CompletionBody(Prompt, Body):
    max_tokens: int | None = Field(default=16, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)


class Envelope:
    """Wraps one request's answer, whole or as chunks."""

    def __init__(self, body: Body, model_name: str) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self._warning = body.warning()
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model_name}
        self._role_sent = False

    def whole(self, reply: Reply) -> Json:
        text = {"message": {"role": "assistant", "content": reply.text}} if self._chat else {"text": reply.text}
        choice = self._choice(text, reply.token_ids, reply.finish_reason)
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice], "usage": _usage(reply), **self._closing(reply)}

    def chunks(self, chunk: Chunk, reply: Reply | None) -> list[Json]:
        """The events for newly settled text, and for the end if there is a reply."""
        events = []
        if chunk.text or (chunk.token_ids and self._body.return_token_ids) or (reply and not self._role_sent):
            events.append(self._chunk([self._choice(self._delta(chunk.text), chunk.token_ids, None)]))
        if reply:
            events.append(self._chunk([self._choice(self._delta(None), [], reply.finish_reason)]))
            if self._body.stream_options.include_usage:
                events.append(self._chunk([]) | {"usage": _usage(reply)})
            events[-1] |= self._closing(reply)
        return events

    def _delta(self, text: str | None) -> Json:
        # Clients concatenate every string in a delta, so the role is sent once.
        role, self._role_sent = {} if self._role_sent else {"role": "assistant"}, True
        if not self._chat:
            return {"text": text or ""}
        return {"delta": role if text is None else {**role, "content": text}}

    def _choice(self, text: Json, token_ids: list[int], finish_reason: str | None) -> Json:
        ids = {"token_ids": token_ids} if self._body.return_token_ids else {}
        return {"index": 0, **text, "logprobs": None, "finish_reason": finish_reason, **ids}

    def _chunk(self, choices: list[Json]) -> Json:
        return {
            **self._head,
            "object": "chat.completion.chunk" if self._chat else "text_completion",
            "choices": choices,
        }

    def _closing(self, reply: Reply) -> Json:
        return {"timings": dataclasses.asdict(reply.timings), **({"warning": self._warning} if self._warning else {})}


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def model_card(name: str, context: int, created: int) -> Json:
    """With the fields of both OpenAI's list and Mercury's."""
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "unmask",
        "name": name,
        "context_length": context,
        "max_output_length": context - 1,
        "input_modalities": ["text"],
        "output_modalities": ["text"],
        "pricing": {"prompt": "0", "completion": "0"},
        "supported_endpoints": ["chat.completions", "completions"],
        "supported_features": [],
        "supported_sampling_parameters": ["temperature", "top_p", "top_k", "seed", "stop"],
    }


def event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
