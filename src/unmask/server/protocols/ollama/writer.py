"""An answer as Ollama sends it: one object, or one on each line."""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from unmask.frontend.deltas import Delta, chunks_of
from unmask.reply import Logprob, Reply, ToolCall
from unmask.request import Json
from unmask.server.openapi import STRING, object_of
from unmask.server.protocols.chat import logprobs_of
from unmask.server.protocols.ollama.body import OllamaChatBody, OllamaGenerateBody
from unmask.server.protocols.wire import line

ANSWER_SCHEMA = object_of(model=STRING, created_at=STRING, done={"const": True}, done_reason=STRING)


class LineWriter:
    def __init__(self, body: OllamaChatBody | OllamaGenerateBody, model: str, began: float) -> None:
        """The time since `began` has gone into loading the model."""
        self.id = f"ollama-{uuid.uuid4().hex}"
        self.streams = body.stream
        self._body = body
        self._model = model
        self._warnings = body.warnings()
        self._began = began
        self._loading_s = time.perf_counter() - began

    def whole(self, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        return self._part(reply.text, reply.reasoning_content, reply.tool_calls, reply.logprobs) | self._ending(reply)

    def events(self, news: Mapping[int, Sequence[Delta]], replies: Sequence[Reply]) -> str:
        """A call comes whole, since its arguments are an object."""
        chunks = [
            chunk for chunk in chunks_of(news.get(0, ()), 0) if chunk.text or chunk.reasoning_content or chunk.logprobs
        ]
        parts = [self._part(chunk.text, chunk.reasoning_content, logprobs=chunk.logprobs) for chunk in chunks]
        for reply in replies:
            if reply.tool_calls:
                parts.append(self._part(calls=reply.tool_calls))
            parts.append(self._part() | self._ending(reply))
        return "".join(map(line, parts))

    def failure(self, error: Json) -> str:
        return line(error)

    def nothing(self) -> Json:
        return self._part()

    def without_answer(self, reason: str) -> Json:
        return self._part() | {"done": True, "done_reason": reason}

    def _part(
        self, text: str = "", thinking: str = "", calls: Sequence[ToolCall] = (), logprobs: Sequence[Logprob] = ()
    ) -> Json:
        beside_text: Json = {"thinking": thinking} if thinking else {}
        if whole_calls := list(_calls(calls)):
            beside_text["tool_calls"] = whole_calls
        part: Json = {"model": self._model, "created_at": timestamp(time.time())}
        if isinstance(self._body, OllamaChatBody):
            part["message"] = {"role": "assistant", "content": text, **beside_text}
        else:
            part |= {"response": text, **beside_text}
        if logprobs:
            part["logprobs"] = logprobs_of(logprobs)
        return part | {"done": False}

    def _ending(self, reply: Reply) -> Json:
        ending: Json = {
            "done": True,
            "done_reason": "stop" if reply.finish_reason in ("stop", "tool_calls") else "length",
            "total_duration": round(1e9 * (time.perf_counter() - self._began)),
            "load_duration": round(1e9 * self._loading_s),
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": round(1e6 * reply.timings.prompt_ms),
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": round(1e6 * reply.timings.decode_ms),
        }
        if isinstance(self._body, OllamaGenerateBody) and self._body.is_chat:
            ending["context"] = self._body.context_after(reply.text)
        if warnings := [*filter(None, [reply.warning]), *self._warnings]:
            ending["warning"] = " ".join(warnings)
        return ending


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _calls(calls: Sequence[ToolCall]) -> Iterator[Json]:
    for call in calls:
        with contextlib.suppress(ValueError):  # it was cut short, as `done_reason` says
            arguments = {"input": call.arguments} if call.type == "custom" else json.loads(call.arguments)
            yield {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}
