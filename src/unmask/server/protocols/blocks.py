"""What Responses and Messages share: a body that becomes a chat request, and an answer written as blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from unmask.errors import RequestError
from unmask.frontend.deltas import Delta, ReasoningDelta, TextDelta, TokenDelta
from unmask.reply import Logprob, PromptProgress, Reply, ToolCall
from unmask.request import CacheSettings, ChatRequest, Json, parse
from unmask.server.protocols import unsupported
from unmask.server.protocols.wire import event

BlockKind = Literal["reasoning", "text", "function", "custom"]


class _Translated(ChatRequest):
    model_config = ConfigDict(extra="ignore")


class BlockBody(CacheSettings):
    """Beside its protocol's fields it takes chat's settings, such as `seed` and `decoding`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)

    def as_chat(self, translated: Json) -> ChatRequest:
        own = {"temperature": self.temperature, "top_p": self.top_p, **self.caching(), **translated}
        given = {name: value for name, value in own.items() if value is not None}
        # Progress lets a stream send events while a long prompt is read. Agents give up on one that sends none.
        request = parse(_Translated, (self.model_extra or {}) | given | {"return_progress": self.stream})
        for name, asked in {"n": request.n > 1, "diffusing": request.diffusing}.items():
            if asked:
                raise RequestError(f"{name} has no place in this route's reply; use /v1/chat/completions.", name)
        return request


class Piece(NamedTuple):
    text: str
    logprobs: Sequence[Logprob] = ()


@dataclass
class Block:
    """An answer is its reasoning, its text, and then each of its calls."""

    index: int
    kind: BlockKind
    call: ToolCall | None = None  # its first piece, which has the id and the name
    pieces: list[Piece] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def logprobs(self) -> list[Logprob]:
        return [entry for piece in self.pieces for entry in piece.logprobs]


class BlockWriter(ABC):
    """Opens, extends and closes one block at a time. A subclass says which events each step is."""

    id: str

    def __init__(self, body: BlockBody) -> None:
        self.streams = body.stream
        self._warnings = unsupported.check(body.model_extra or {})
        self._blocks: list[Block] = []
        self._begun = False
        self._unsent_logprobs: list[Logprob] = []

    def whole(self, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        self._unsent_logprobs += reply.logprobs
        self._translated([ReasoningDelta(reply.reasoning_content), TextDelta(reply.text), *reply.tool_calls])
        self._last_block_closed(reply)
        return self._reply(reply)

    def events(self, news: Mapping[int, Sequence[Delta]], replies: Sequence[Reply]) -> str:
        deltas = news.get(0, ())
        self._unsent_logprobs += (own for delta in deltas if isinstance(delta, TokenDelta) for own in delta.logprobs)
        progress = next((delta for delta in deltas if isinstance(delta, PromptProgress)), None)
        events: list[Json] = []
        if progress and not self._blocks:
            events += self._waiting() if self._begun else self._opening(progress)
            self._begun = True
        events += self._translated(deltas)
        for reply in replies:
            events += [*self._last_block_closed(reply), *self._closing(reply)]
        return self._sent(events)

    def failure(self, error: Json) -> str:
        return event(error)

    @abstractmethod
    def _reply(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _opening(self, progress: PromptProgress) -> list[Json]: ...

    @abstractmethod
    def _waiting(self) -> list[Json]:
        """While the prompt is being read."""

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _extended(self, block: Block, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _closing(self, reply: Reply) -> list[Json]: ...

    def _sent(self, events: Iterable[Json]) -> str:
        return "".join(map(event, events))

    def _warning(self, reply: Reply) -> Json:
        warning = " ".join(filter(None, [reply.warning, *self._warnings]))
        return {"warning": warning} if warning else {}

    def _translated(self, deltas: Sequence[Delta]) -> list[Json]:
        events: list[Json] = []
        for delta in deltas:
            match delta:
                case ReasoningDelta(text) if text:
                    events += self._add("reasoning", Piece(text))
                case TextDelta(text) if text:
                    events += self._add("text", Piece(text, self._unsent_logprobs))
                    self._unsent_logprobs = []
                case ToolCall():
                    events += self._add(delta.type, Piece(delta.arguments), delta)
        return events

    def _add(self, kind: BlockKind, piece: Piece, call: ToolCall | None = None) -> Iterator[Json]:
        blocks = self._blocks
        if not blocks or blocks[-1].kind != kind or (call and call.id):
            yield from self._closed(blocks[-1]) if blocks else ()
            blocks.append(Block(len(blocks), kind, call))
            yield from self._opened(blocks[-1])
        if piece.text:
            blocks[-1].pieces.append(piece)
            yield from self._extended(blocks[-1], piece)

    def _last_block_closed(self, reply: Reply) -> list[Json]:
        is_empty = not (reply.text or reply.tool_calls)  # clients still look for a text
        events = [*self._add("text", Piece(""))] if is_empty else []
        self._blocks[-1].is_cut = reply.finish_reason in ("length", "cancelled")
        return events + self._closed(self._blocks[-1])
