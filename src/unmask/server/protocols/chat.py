"""OpenAI's chat completions."""

from collections.abc import Sequence
from typing import Any, ClassVar

from fastapi import FastAPI
from pydantic import Field, model_validator

from unmask.errors import RequestError
from unmask.frontend.chat import prepare_chat
from unmask.frontend.deltas import Delta
from unmask.library.residents import Residents
from unmask.reply import Chunk, Logprob, Reply, ToolCall
from unmask.request import ChatRequest, Json
from unmask.server import openapi
from unmask.server.protocols.choices import Body, ChoicesWriter, add_route, spelling


class ChatBody(ChatRequest, Body):
    functions: list[Json] = Field(default=[], max_length=256, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _functions_as_tools(cls, data: Any) -> Any:
        """OpenAI's older fields."""
        if not isinstance(data, dict) or not data.get("functions") or not isinstance(data["functions"], list):
            return data
        if data.get("tools"):
            raise RequestError("functions and tools mean the same, and both are given.", "functions")
        choice = data.get("function_call")
        return data | {
            "tools": [{"function": function} for function in data["functions"]],
            "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
            "parallel_tool_calls": False,
        }


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    content_schema: ClassVar[Json] = {
        "message": openapi.object_of(role={"const": "assistant"}, content=openapi.MAYBE_STRING)
    }

    def _content(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning_content:
            message["reasoning_content"] = reply.reasoning_content
        if reply.tool_calls:
            message["content"] = reply.text or None
            message |= self._calls(reply.tool_calls)
        return {"message": message}

    def _content_delta(self, chunk: Chunk, text: str | None, first: bool) -> Json:
        # Clients concatenate every string in a delta, so the role is sent once.
        delta: Json = {"role": "assistant"} if first else {}
        if chunk.reasoning_content:
            delta["reasoning_content"] = chunk.reasoning_content
        if text is not None:
            delta["content"] = text
        if chunk.tool_calls:
            delta |= self._calls(chunk.tool_calls)
        return {"delta": delta}

    def _calls(self, calls: Sequence[ToolCall]) -> Json:
        if self._has_functions:
            return {"function_call": _call(calls[0])["function"]}
        return {"tool_calls": [_call(call) for call in calls]}

    def _ending(self, reply: Reply) -> Json:
        if self._has_functions and reply.finish_reason == "tool_calls":
            return super()._ending(reply) | {"finish_reason": "function_call"}
        return super()._ending(reply)

    @property
    def _has_functions(self) -> bool:
        return isinstance(self._body, ChatBody) and bool(self._body.functions)

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        return {"content": logprobs_of(entries)}

    def _chunks(self, index: int, deltas: Sequence[Delta]) -> list[Json]:
        if index in self._begun or not self._body.logprobs:
            return super()._chunks(index, deltas)
        # OpenAI's client counts the log-probabilities of a first chunk twice.
        opening = self._chunk([self._streamed_choice(index)])
        return [opening, *super()._chunks(index, deltas)]


def add_routes(app: FastAPI, models: Residents) -> None:
    add_route(app, models, "/v1/chat/completions", ChatBody, prepare_chat, ChatWriter)


def logprobs_of(entries: Sequence[Logprob]) -> list[Json]:
    return [_logprob(entry) | {"top_logprobs": [*map(_logprob, entry.top)]} for entry in entries]


def _call(call: ToolCall) -> Json:
    if call.type == "custom":
        custom = {"name": call.name, "input": call.arguments}
        return {"index": call.index, "id": call.id, "type": "custom", "custom": custom}
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _logprob(entry: Logprob) -> Json:
    return {"token": spelling(entry), "logprob": entry.logprob, "bytes": list(entry.bytes)}
