"""OpenAI's chat completions."""

from collections.abc import Sequence
from typing import ClassVar

from fastapi import FastAPI

from unmask.frontend.chat import prepare_chat
from unmask.frontend.deltas import Delta
from unmask.frontend.runtime import Runtime
from unmask.reply import Chunk, Logprob, Reply, ToolCall
from unmask.request import ChatRequest, Json
from unmask.server import openapi
from unmask.server.protocols.choices import Body, ChoicesWriter, add_route, spelling


class ChatBody(ChatRequest, Body):
    pass


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    content_schema: ClassVar[Json] = {
        "message": openapi.object_of(role={"const": "assistant"}, content=openapi.MAYBE_STRING)
    }

    def _content(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.tool_calls:
            message["content"] = reply.text or None
            message["tool_calls"] = [_call(call) for call in reply.tool_calls]
        return {"message": message}

    def _content_delta(self, chunk: Chunk, text: str | None, first: bool) -> Json:
        # Clients concatenate every string in a delta, so the role is sent once.
        delta: Json = {"role": "assistant"} if first else {}
        if text is not None:
            delta["content"] = text
        if chunk.tool_calls:
            delta["tool_calls"] = [_call(call) for call in chunk.tool_calls]
        return {"delta": delta}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        return {"content": [_logprob(entry) | {"top_logprobs": [*map(_logprob, entry.top)]} for entry in entries]}

    def _chunks(self, index: int, deltas: Sequence[Delta]) -> list[Json]:
        if index in self._begun or not self._body.logprobs:
            return super()._chunks(index, deltas)
        # OpenAI's client counts the log-probabilities of a first chunk twice.
        opening = self._chunk([self._streamed_choice(index)])
        return [opening, *super()._chunks(index, deltas)]


def add_routes(app: FastAPI, runtime: Runtime) -> None:
    add_route(app, runtime, "/v1/chat/completions", ChatBody, prepare_chat, ChatWriter)


def _call(call: ToolCall) -> Json:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _logprob(entry: Logprob) -> Json:
    return {"token": spelling(entry), "logprob": entry.logprob, "bytes": list(entry.bytes)}
