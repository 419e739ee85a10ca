"""Rebuilds an answer from stamped chunks, and remembers when each part of it came to stay."""

import os
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from unmask.measure.sse import Json, StreamError

_THINKING = re.compile(r"(?:.*?</think>|\s*<think>.*)?\s*", re.DOTALL)  # a template may have opened the tag

# The finish reasons with which servers end a request that they did not complete.
ABORTED = ("error", "abort", "aborted", "cancelled", "canceled", "timeout", "insufficient_system_resource")

_Tokens = Annotated[int | None, Field(ge=0, le=10**12)]


class StreamedCall(BaseModel):
    name: str = ""
    arguments: str = ""


class ClaimedUsage(BaseModel):
    """The server's own counts. They are billed and checked, but never make a rate."""

    prompt_tokens: _Tokens = None
    cached_tokens: _Tokens = None
    completion_tokens: _Tokens = None
    reasoning_tokens: _Tokens = None


class _CallDelta(BaseModel):
    index: int | None = None
    function: StreamedCall = StreamedCall()


class _ChunkDelta(BaseModel):
    content: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[_CallDelta] = []


class _ChunkChoice(BaseModel):
    delta: _ChunkDelta | None = None
    message: _ChunkDelta = _ChunkDelta()  # from a server that does not stream
    finish_reason: str | None = None


class _ChunkUsage(ClaimedUsage):
    prompt_tokens_details: ClaimedUsage | None = None
    completion_tokens_details: ClaimedUsage | None = None


class _DiffusionMeta(BaseModel):
    diffusion_content: bool = False


class _ChatChunk(BaseModel):
    model: str = ""
    system_fingerprint: str = ""
    choices: list[_ChunkChoice] = []
    usage: _ChunkUsage | None = None
    diffusion_meta: _DiffusionMeta = _DiffusionMeta()


@dataclass(frozen=True)
class RebuiltAnswer:
    text: str
    calls: list[StreamedCall]
    reasoning: str
    arrivals: list[tuple[float, int]]  # when, and how many characters of the answer then came to stay

    @property
    def delivered(self) -> str:
        return self.text + "".join(call.name + call.arguments for call in self.calls)


class Timeline:
    def __init__(self, replacing: bool = False) -> None:
        self.model = ""
        self.fingerprint = ""
        self.usage = ClaimedUsage()
        self.finish_reason: str | None = None
        self.characters = 0  # held now, reasoning and tool calls included
        self._replacing = replacing
        self._pieces: list[tuple[float, str]] = []  # the visible text, each piece with the time it last changed
        self._reasoning: list[str] = []
        self._call_pieces: list[tuple[float, int, StreamedCall]] = []

    def add(self, at: float, event: Json) -> None:
        try:
            chunk = _ChatChunk.model_validate(_without_nulls(event))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise StreamError(f"A chunk's {place} is not as in OpenAI's chat format; check the URL.") from None
        self.model = chunk.model or self.model
        self.fingerprint = chunk.system_fingerprint or self.fingerprint
        self._replacing |= chunk.diffusion_meta.diffusion_content
        if usage := chunk.usage:
            self.usage = ClaimedUsage(
                prompt_tokens=usage.prompt_tokens,
                cached_tokens=(usage.prompt_tokens_details or usage).cached_tokens,
                completion_tokens=usage.completion_tokens,
                reasoning_tokens=(usage.completion_tokens_details or usage).reasoning_tokens,
            )
        for choice in chunk.choices[:1]:
            self.finish_reason = choice.finish_reason or self.finish_reason
            self._take(at, choice.delta or choice.message)

    def answer(self) -> RebuiltAnswer:
        visible = "".join(piece for _, piece in self._pieces)
        thought = _THINKING.match(visible)
        start = thought.end() if thought else 0
        arrivals = []
        end = 0
        for at, piece in self._pieces:
            end += len(piece)
            if end > start:
                arrivals.append((at, min(len(piece), end - start)))
        parts: dict[int, list[StreamedCall]] = {}
        for at, index, part in self._call_pieces:
            parts.setdefault(index, []).append(part)
            arrivals.append((at, len(part.name + part.arguments)))
        calls = [
            StreamedCall(name=_whole(*(p.name for p in own)), arguments=_whole(*(p.arguments for p in own)))
            for own in parts.values()
        ]
        reasoning = _whole(*self._reasoning, visible[:start].strip())
        return RebuiltAnswer(_whole(visible[start:]), calls, reasoning, sorted(arrivals))

    def _take(self, at: float, delta: _ChunkDelta) -> None:
        if reasoning := delta.reasoning_content or delta.reasoning:
            self._reasoning.append(reasoning)
            self.characters += len(reasoning)
        new = self._replace(delta.content) if self._replacing and delta.content else delta.content
        if new:
            self._pieces.append((at, new))
            self.characters += len(new)
        for place, call in enumerate(delta.tool_calls):
            if size := len(call.function.name + call.function.arguments):
                self._call_pieces.append((at, place if call.index is None else call.index, call.function))
                self.characters += size

    def _replace(self, frame: str) -> str:
        """Drops what the frame changes, and returns what it adds to the rest."""
        same = 0
        for number, (at, piece) in enumerate(self._pieces):
            if not frame.startswith(piece, same):
                kept = os.path.commonprefix([piece, frame[same : same + len(piece)]])  # noqa: RUF071
                self.characters -= sum(len(gone) for _, gone in self._pieces[number:]) - len(kept)
                self._pieces[number:] = [(at, kept)] if kept else []
                return frame[same + len(kept) :]
            same += len(piece)
        return frame[same:]


def _without_nulls(value: Any, depth: int = 8) -> Any:
    """Servers send null for whatever they have not got."""
    if depth and isinstance(value, dict):
        return {name: _without_nulls(item, depth - 1) for name, item in value.items() if item is not None}
    return [_without_nulls(item, depth - 1) for item in value] if depth and isinstance(value, list) else value


def _whole(*parts: str) -> str:
    """Joins the parts, and with them any surrogate pair that two chunks shared."""
    return "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
