"""OpenAI's reply of `choices`, which chat, completions and Mercury's routes share, with `timings` and token ids."""

import dataclasses
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import ConfigDict, Field, model_validator

from unmask.errors import RequestError
from unmask.frontend.deltas import Delta, chunks_of, reply_in
from unmask.frontend.interface import Prepared
from unmask.frontend.runtime import Runtime
from unmask.library.residents import Residents
from unmask.reply import Chunk, Frame, Logprob, Reply
from unmask.request import Fields, Json, Settings
from unmask.server import openapi
from unmask.server.protocols import routes, unsupported
from unmask.server.protocols.wire import event

_NOTHING = Chunk("", [])


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Settings):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_extra_body(cls, data: Any) -> Any:
        """Inception's SDK sends its `extra_params` under this key."""
        if isinstance(data, dict) and isinstance(data.get("extra_body"), dict):
            return data["extra_body"] | data
        return data

    def model_post_init(self, _: object) -> None:
        if self.max_completion_tokens:
            self.max_tokens = self.max_completion_tokens


class ChoicesWriter(ABC):
    id_prefix: ClassVar[str]
    kind: ClassVar[str]  # the reply's `object`
    chunk_kind: ClassVar[str]
    content_schema: ClassVar[Json]  # of what `_content` gives

    def __init__(self, body: Body, runtime: Runtime) -> None:
        if body.diffusing and not body.stream:
            raise RequestError("diffusing needs a stream; add stream: true.", "diffusing", "diffusing_not_supported")
        self._warnings = unsupported.check(body.model_extra or {})
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.streams = body.stream
        self._body = body
        self._head = {
            "id": self.id,
            "created": int(time.time()),
            "model": runtime.checkpoint.name,
            "system_fingerprint": runtime.fingerprint,
        }
        self._begun: set[int] = set()  # the choices that have had a chunk

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(index, self._content(reply), reply) | self._ending(reply)
            for index, reply in enumerate(replies)
        ]
        usage = self._usage(replies)
        return {**self._head, "object": self.kind, "choices": choices, "usage": usage, **self._closing(replies)}

    def events(self, news: Mapping[int, Sequence[Delta]], replies: Sequence[Reply]) -> str:
        chunks = [own for index, deltas in news.items() for own in self._chunks(index, deltas)]
        if not replies:
            return "".join(map(event, chunks))
        if self._body.stream_options.include_usage:
            latency = max(r.timings.queue_ms + r.timings.prompt_ms + r.timings.decode_ms for r in replies)
            totals = {"usage": self._usage(replies), "server_timing": {"server_latency_ms": round(latency, 3)}}
            chunks.append(self._chunk([]) | totals)
        chunks[-1] |= self._closing(replies)
        return "".join(map(event, chunks)) + "data: [DONE]\n\n"

    def failure(self, error: Json) -> str:
        return event(error)

    @abstractmethod
    def _content(self, reply: Reply) -> Json:
        """The part of a choice that holds the whole answer."""

    @abstractmethod
    def _content_delta(self, chunk: Chunk, text: str | None, first: bool) -> Json:
        """The part of a streamed choice that holds what is new. `text` stands in for the chunk's."""

    @abstractmethod
    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json: ...

    def _chunks(self, index: int, deltas: Sequence[Delta]) -> list[Json]:
        chunks = []
        for chunk in chunks_of(deltas, index):
            text = self._text_of(chunk)
            extras = chunk.logprobs or chunk.prompt_logprobs or (chunk.token_ids and self._body.return_token_ids)
            if text is not None or chunk.reasoning_content or chunk.tool_calls or chunk.prompt_progress or extras:
                chunks.append(self._chunk([self._streamed_choice(index, chunk, text)]) | _beside_choices(chunk))
        if reply := reply_in(deltas):
            if not (reply.text or reply.tool_calls or self._body.diffusing):  # or clients would make it null
                chunks.append(self._chunk([self._streamed_choice(index, text="")]))
            chunks.append(self._chunk([self._streamed_choice(index) | self._ending(reply)]))
        return chunks

    def _ending(self, reply: Reply) -> Json:
        ending: Json = {"finish_reason": reply.finish_reason}
        if reply.reasoning_finish_reason:
            ending["reasoning_finish_reason"] = reply.reasoning_finish_reason
        if reply.blanks:
            ending["blanks"] = reply.blanks
        return ending

    def _text_of(self, chunk: Chunk) -> str | None:
        """With frames, any content replaces the text so far, so only a frame may carry some."""
        if self._body.diffusing:
            return chunk.frame.text if chunk.frame else None
        return chunk.text or None

    def _streamed_choice(self, index: int, chunk: Chunk = _NOTHING, text: str | None = None) -> Json:
        content = self._content_delta(chunk, text, first=index not in self._begun)
        self._begun.add(index)
        return self._choice(index, content, chunk)

    def _choice(self, index: int, content: Json, part: Chunk | Reply) -> Json:
        ids = {"token_ids": part.token_ids} if self._body.return_token_ids else {}
        logprobs = self._logprobs(index, [*part.prompt_logprobs, *part.logprobs]) if self._body.logprobs else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": None, **ids}

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": choices}

    def _usage(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many answers it has."""
        prompts = [reply.usage for reply in replies[:: self._body.n]]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(reply.usage.completion_tokens for reply in replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(reply.usage.reasoning_tokens for reply in replies)},
        }

    def _closing(self, replies: Sequence[Reply]) -> Json:
        """What belongs to the request as a whole."""
        first = replies[0]
        closing: Json = {"timings": dataclasses.asdict(first.timings)}
        warnings = [*dict.fromkeys(reply.warning for reply in replies), *self._warnings]
        if any(warnings):
            closing["warning"] = " ".join(filter(None, warnings))
        if self._body.reasoning_summary:
            status = "skipped" if first.reasoning_summary is None else "complete"
            closing["reasoning_summary"] = {"content": first.reasoning_summary, "status": status}
        return closing


AnyBody = TypeVar("AnyBody", bound=Body)


def add_route(
    app: FastAPI,
    models: Residents,
    path: str,
    kind: type[AnyBody],
    prepare: Callable[[Runtime, AnyBody], Prepared | list[Prepared]],
    writer: type[ChoicesWriter],
) -> None:
    """Adds a route that gives `n` answers to each prompt of its body."""

    def prepare_all(runtime: Runtime, body: AnyBody) -> list[Prepared]:
        prepared = prepare(runtime, body)
        prompts = prepared if isinstance(prepared, list) else [prepared]
        return [prompt for prompt in prompts for _ in range(body.n)]

    async def handle(request: Request, body: AnyBody) -> Response:
        runtime = await routes.lease(request, models, body.model)
        return await routes.answer(request, runtime, writer(body, runtime), lambda: prepare_all(runtime, body))

    routes.post(app, path, kind, handle, openapi.choices_schema(writer.kind, writer.content_schema))


def spelling(entry: Logprob) -> str:
    return entry.bytes.decode(errors="backslashreplace")


def _beside_choices(chunk: Chunk) -> Json:
    beside: Json = {}
    if chunk.prompt_progress:
        beside["prompt_progress"] = dataclasses.asdict(chunk.prompt_progress)
    if chunk.frame:
        beside["diffusion_meta"] = _diffusion_meta(chunk.frame)
    return beside


def _diffusion_meta(frame: Frame) -> Json:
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
