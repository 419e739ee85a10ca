"""Requests and replies as they travel: OpenAI's and Mercury's shapes, with `timings` and vLLM's token ids."""

import dataclasses
import json
import time
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from unmask.errors import RequestError
from unmask.reply import Chunk, Frame, Logprob, Reply, ToolCall
from unmask.request import Fields, Json, Settings

# Fields that are understood but not implemented, each with the values that ask for nothing.
_UNAPPLIED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "verbosity": (),
    "extra_body": ({},),  # Inception's SDK sends its `extra_params` under this key
}
_NOTHING = Chunk("", [])


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Settings):
    model_config = ConfigDict(extra="allow")
    kind: ClassVar[str] = "chat.completion"  # the reply's `object`. All but text_completion are shaped like chat

    model: str | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    def model_post_init(self, _: object) -> None:
        if self.max_completion_tokens:
            self.max_tokens = self.max_completion_tokens


class Envelope:
    """Wraps one request's answers, whole or as chunks."""

    def __init__(self, body: Body, model_name: str) -> None:
        if body.diffusing and not body.stream:
            raise RequestError("diffusing needs a stream; add stream: true.", "diffusing", "diffusing_not_supported")
        self.body = body
        self._chat = body.kind != "text_completion"
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model_name}
        self._offsets: dict[int, int] = {}  # of the choices that have begun: characters covered by their logprobs
        self._introduced: set[int] = set()

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
            if reply.tool_calls:
                message["tool_calls"] = [_call(call) for call in reply.tool_calls]
            text = {"message": message} if self._chat else {"text": reply.text}
            choices.append(self._choice(index, text, reply, reply.finish_reason) | _blanks(reply))
        usage = self._usage(replies)
        return {**self._head, "object": self.body.kind, "choices": choices, "usage": usage, **self._closing(replies)}

    def chunks(self, chunk: Chunk, reply: Reply | None) -> list[Json]:
        """The events for one answer's news, and for its end if there is a reply."""
        # With frames, any content replaces the text so far, so only a frame may carry some.
        text = chunk.frame.text if chunk.frame else None if self.body.diffusing else chunk.text or None
        if text is None and reply and not reply.tool_calls and chunk.index not in self._introduced:
            text = ""
        extras = chunk.logprobs or chunk.prompt_logprobs or (chunk.token_ids and self.body.return_token_ids)
        events = []
        if self._chat and chunk.index not in self._introduced and self.body.logprobs:
            # OpenAI's client counts the log-probabilities of a first chunk twice.
            events.append(self._chunk([self._choice(chunk.index, self._delta(chunk.index, None, ()), _NOTHING, None)]))
        if text is not None or chunk.tool_calls or extras:
            choice = self._choice(chunk.index, self._delta(chunk.index, text, chunk.tool_calls), chunk, None)
            events.append(self._chunk([choice]) | ({"diffusion_meta": _meta(chunk.frame)} if chunk.frame else {}))
        if reply:
            last = self._choice(chunk.index, self._delta(chunk.index, None, ()), _NOTHING, reply.finish_reason)
            events.append(self._chunk([last | _blanks(reply)]))
        return events

    def closed(self, events: list[Json], replies: Sequence[Reply]) -> list[Json]:
        """The stream's last events, with what belongs to the request as a whole."""
        if self.body.stream_options.include_usage:
            latency = max(r.timings.queue_ms + r.timings.prompt_ms + r.timings.decode_ms for r in replies)
            totals = {"usage": self._usage(replies), "server_timing": {"server_latency_ms": round(latency, 3)}}
            events = [*events, self._chunk([]) | totals]
        return [*events[:-1], events[-1] | self._closing(replies)]

    def _delta(self, index: int, text: str | None, calls: Sequence[ToolCall]) -> Json:
        # Clients concatenate every string in a delta, so the role is sent once.
        delta: Json = {} if index in self._introduced else {"role": "assistant"}
        self._introduced.add(index)
        if not self._chat:
            return {"text": text or ""}
        if text is not None:
            delta["content"] = text
        if calls:
            delta["tool_calls"] = [_call(call) for call in calls]
        return {"delta": delta}

    def _choice(self, index: int, text: Json, part: Chunk | Reply, finish_reason: str | None) -> Json:
        ids = {"token_ids": part.token_ids} if self.body.return_token_ids else {}
        logprobs = self._logprobs(index, [*part.prompt_logprobs, *part.logprobs])
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": finish_reason, **ids}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json | None:
        if not self.body.logprobs:
            return None
        if self._chat:
            return {"content": [_logprob(e) | {"top_logprobs": [_logprob(other) for other in e.top]} for e in entries]}
        offsets = []
        for entry in entries:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in entry.bytes)
        return {
            "tokens": [_spelling(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                None if entry.logprob is None else {_spelling(other): other.logprob for other in (*entry.top, entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": "chat.completion.chunk" if self._chat else self.body.kind, "choices": choices}

    def _usage(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many answers it has."""
        prompts = [reply.usage for reply in replies[:: self.body.n]]
        read, written = sum(u.prompt_tokens for u in prompts), sum(reply.usage.completion_tokens for reply in replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(reply.usage.reasoning_tokens for reply in replies)},
        }

    def _closing(self, replies: Sequence[Reply]) -> Json:
        first, extra = replies[0], self.body.model_extra or {}
        closing: Json = {"timings": dataclasses.asdict(first.timings)}
        unapplied = [name for name, idle in _UNAPPLIED.items() if name in extra and extra[name] not in idle]
        warnings = [*dict.fromkeys(reply.warning for reply in replies)]
        warnings += [f"{name} is not applied: it is not supported." for name in unapplied]
        if any(warnings):
            closing["warning"] = " ".join(filter(None, warnings))
        if self.body.reasoning_summary:
            status = "skipped" if first.reasoning_summary is None else "complete"
            closing["reasoning_summary"] = {"content": first.reasoning_summary, "status": status}
        return closing


def event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _blanks(reply: Reply) -> Json:
    return {"blanks": reply.blanks} if reply.blanks else {}


def _call(call: ToolCall) -> Json:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _logprob(entry: Logprob) -> Json:
    return {"token": _spelling(entry), "logprob": entry.logprob, "bytes": list(entry.bytes)}


def _spelling(entry: Logprob) -> str:
    return entry.bytes.decode(errors="backslashreplace")


def _meta(frame: Frame) -> Json:
    tokens = [
        {"text": t.text, "state": t.state, "confidence": t.confidence and round(t.confidence, 3), "pass": t.settled_in}
        for t in frame.tokens
    ]
    return {
        "diffusion_content": True,
        "diffusion_progress": frame.progress,
        "pass": frame.passes,
        "elapsed_ms": frame.elapsed_ms,
        "first": frame.first,
        "tokens": tokens,
    }
