"""An answer as one of Anthropic's messages, whole or as events."""

import json
import uuid

from unmask.errors import RequestError
from unmask.frontend.runtime import Runtime
from unmask.reply import PromptProgress, Reply
from unmask.request import Json
from unmask.request.fields import plain_json
from unmask.server.openapi import COUNT, STRING, object_of
from unmask.server.protocols.blocks import Block, BlockWriter, Piece
from unmask.server.protocols.messages.body import MessagesBody

MESSAGE_SCHEMA = object_of(
    id=STRING,
    type={"const": "message"},
    role={"const": "assistant"},
    model=STRING,
    content={"type": "array", "items": object_of(type={"enum": ["thinking", "text", "tool_use"]})},
    stop_reason=STRING,
    usage=object_of(input_tokens=COUNT, cache_read_input_tokens=COUNT, output_tokens=COUNT),
)

_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "function": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, runtime: Runtime) -> None:
        super().__init__(body)
        self.id = f"msg_{uuid.uuid4().hex}"
        self._context = runtime.context
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": runtime.checkpoint.name}

    def _reply(self, reply: Reply) -> Json:
        content = [own for block in self._blocks if (own := _whole(block))]
        return self._head | {"content": content, **self._ending(reply), "usage": _usage(reply)} | self._warning(reply)

    def _opening(self, progress: PromptProgress) -> list[Json]:
        usage = _input_usage(progress.total, progress.cache) | {"output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def _waiting(self) -> list[Json]:
        return [{"type": "ping"}]

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _empty(block)}]

    def _extended(self, block: Block, piece: Piece) -> list[Json]:
        kind, name = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, name: piece.text})]

    def _closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def _closing(self, reply: Reply) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(reply), "usage": _usage(reply)}
        return [last | self._warning(reply), {"type": "message_stop"}]

    def _ending(self, reply: Reply) -> Json:
        if reply.finish_reason == "tool_calls":
            reason = "tool_use"
        elif reply.finish_reason == "stop":
            reason = "end_turn" if reply.stop_sequence is None else "stop_sequence"
        elif reply.usage.prompt_tokens + reply.usage.completion_tokens >= self._context:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": reply.stop_sequence}


def _empty(block: Block) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _whole(block: Block) -> Json | None:
    """None for a call that was cut short, since half of its input is no object."""
    if block.kind == "reasoning":
        return _empty(block) | {"thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return _empty(block) | {"text": block.text}
    try:
        return _empty(block) | {"input": plain_json(json.loads(block.text))}
    except ValueError:
        if block.is_cut:
            return None
        message = "The model's call holds a number too large for JSON; give it a maximum."
        raise RequestError(message, "tools", "invalid_output") from None


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return _input_usage(usage.prompt_tokens, usage.cached_tokens) | {"output_tokens": usage.completion_tokens}


def _input_usage(total: int, cached: int) -> Json:
    """Here the three add up to the prompt."""
    return {"input_tokens": total - cached, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}
