"""An answer as one of OpenAI's responses, whole or as events."""

import itertools
import time
from collections.abc import Callable, Iterable

from unmask.frontend.runtime import Runtime
from unmask.reply import PromptProgress, Reply, Usage
from unmask.request import Json
from unmask.server.openapi import COUNT, STRING, object_of
from unmask.server.protocols.blocks import Block, BlockWriter, Piece
from unmask.server.protocols.chat import logprobs_of
from unmask.server.protocols.responses.body import ResponsesBody
from unmask.server.protocols.responses.ids import item_id
from unmask.server.protocols.responses.items import qualified

RESPONSE_SCHEMA = object_of(
    id=STRING,
    object={"const": "response"},
    created_at=COUNT,
    model=STRING,
    status={"enum": ["completed", "incomplete"]},
    output={"type": "array", "items": object_of(id=STRING, type=STRING, status=STRING)},
    usage=object_of(input_tokens=COUNT, output_tokens=COUNT, total_tokens=COUNT),
)

_NOT_ECHOED = {"model", "input", "include", "stream", "cache_prompt", "cache_salt"}
# By the kind of block: its item's type, the prefix of its id, and the field that holds its text.
_ITEMS = {
    "reasoning": ("reasoning", "rs", "text"),
    "text": ("message", "msg", "text"),
    "function": ("function_call", "fc", "arguments"),
    "custom": ("custom_tool_call", "ctc", "input"),
}
# The stems of its events' names: for its text, and for the part that holds it, if one does.
_EVENTS = {
    "reasoning": ("reasoning_text", "content_part"),
    "summary": ("reasoning_summary_text", "reasoning_summary_part"),
    "text": ("output_text", "content_part"),
    "function": ("function_call_arguments", None),
    "custom": ("custom_tool_call_input", None),
}


class ResponseWriter(BlockWriter):
    def __init__(self, name: str, body: ResponsesBody, runtime: Runtime, keep: Callable[[Json], None]) -> None:
        """`keep` is given the finished response, before the client is."""
        super().__init__(body)
        self.id = name
        self._body = body
        self._keep = keep
        self._numbers = itertools.count()
        self._in_namespaces = {str(qualified(tool)): tool for tool in body.declared() if tool.get("namespace")}
        self._head = {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": runtime.checkpoint.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **body.model_dump(include=ResponsesBody.model_fields.keys() - _NOT_ECHOED),
        }

    def failure(self, error: Json) -> str:
        """Agents wait for `response.failed`, and OpenAI's client raises on an event that has an `error`."""
        failed = self._head | {"status": "failed", **error}
        raised = {**error["error"], **error, "type": "error"}
        return self._sent([{"type": "response.failed", "response": failed}, raised])

    def _reply(self, reply: Reply) -> Json:
        response = self._head | {
            "status": "completed",
            "output": [self._item(block) for block in self._blocks],
            "usage": _usage(reply.usage),
            **self._warning(reply),
        }
        if reply.finish_reason in ("length", "cancelled"):
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if reply.finish_reason != "cancelled":
            self._keep(response)
        return response

    def _opening(self, progress: PromptProgress) -> list[Json]:
        return [{"type": "response.created", "response": self._head}, *self._waiting()]

    def _waiting(self) -> list[Json]:
        """Without the echo of the request, which may be long."""
        return [{"type": "response.in_progress", "response": self._head | {"instructions": None, "tools": []}}]

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index}
        if part := _EVENTS[self._channel(block)][1]:
            empty: Json = item | {name: [] for name in ("content", "summary") if name in item}
            return [added | {"item": empty}, self._event(block, f"{part}.added", part=self._part(block))]
        return [added | {"item": item}]

    def _extended(self, block: Block, piece: Piece) -> list[Json]:
        event = self._event(block, f"{_EVENTS[self._channel(block)][0]}.delta", delta=piece.text)
        if block.kind == "text":
            event["logprobs"] = logprobs_of(piece.logprobs)
        return [event]

    def _closed(self, block: Block) -> list[Json]:
        stem, part = _EVENTS[self._channel(block)]
        done = self._event(block, f"{stem}.done", **{_ITEMS[block.kind][2]: block.text})
        if block.kind == "text":
            done["logprobs"] = logprobs_of(block.logprobs)
        part_done = [self._event(block, f"{part}.done", part=self._part(block))] if part else []
        item_done = {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}
        return [done, *part_done, item_done]

    def _closing(self, reply: Reply) -> list[Json]:
        response = self._reply(reply)
        return [{"type": f"response.{response['status']}", "response": response}]

    def _sent(self, events: Iterable[Json]) -> str:
        return super()._sent(event | {"sequence_number": next(self._numbers)} for event in events)

    def _channel(self, block: Block) -> str:
        """A client that asks for a summary of the reasoning looks nowhere else, so it gets all of it there."""
        return "summary" if block.kind == "reasoning" and self._body.reasoning.summary else block.kind

    def _event(self, block: Block, name: str, **fields: object) -> Json:
        event = {"type": f"response.{name}", "item_id": self._id_of(block), "output_index": block.index, **fields}
        if block.call:
            return event
        return event | {"summary_index" if self._channel(block) == "summary" else "content_index": 0}

    def _id_of(self, block: Block) -> str:
        return item_id(_ITEMS[block.kind][1], self.id, block.index)

    def _item(self, block: Block) -> Json:
        kind, _, field = _ITEMS[block.kind]
        item: Json = {"id": self._id_of(block), "type": kind, "status": "incomplete" if block.is_cut else "completed"}
        if block.call:
            tool = self._in_namespaces.get(block.call.name)
            names: Json = {"namespace": tool["namespace"], "name": tool["name"]} if tool else {"name": block.call.name}
            return item | {"call_id": block.call.id, **names, field: block.text}
        if block.kind == "text":
            return item | {"role": "assistant", "content": [self._part(block)]}
        parts = [self._part(block)]
        return item | ({"summary": parts} if self._channel(block) == "summary" else {"summary": [], "content": parts})

    def _part(self, block: Block) -> Json:
        if block.kind == "text":
            return {
                "type": "output_text",
                "text": block.text,
                "annotations": [],
                "logprobs": logprobs_of(block.logprobs),
            }
        return {"type": f"{self._channel(block)}_text", "text": block.text}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
