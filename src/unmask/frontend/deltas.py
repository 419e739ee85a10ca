"""What comes back from a running answer. A protocol only translates these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from unmask.reply import Chunk, Frame, Logprob, PromptProgress, Reply, ToolCall


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str


@dataclass(frozen=True, slots=True)
class TokenDelta:
    """The tokens behind the other deltas."""

    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True, slots=True)
class End:
    """The last delta. The reply holds the whole answer, its usage and why it ended."""

    reply: Reply


Delta = PromptProgress | ReasoningDelta | TextDelta | ToolCall | TokenDelta | Frame | End


def merged(deltas: Sequence[Delta]) -> list[Delta]:
    """The same news in as few deltas as can hold it, in the order in which an answer is written."""
    chunk = chunk_of(deltas)
    fewer: list[Delta] = [chunk.prompt_progress] if chunk.prompt_progress else []
    if chunk.reasoning_content:
        fewer.append(ReasoningDelta(chunk.reasoning_content))
    if chunk.text:
        fewer.append(TextDelta(chunk.text))
    fewer += chunk.tool_calls
    if chunk.token_ids or chunk.prompt_logprobs:
        fewer.append(TokenDelta(chunk.token_ids, chunk.logprobs, chunk.prompt_logprobs))
    return fewer + [delta for delta in deltas if isinstance(delta, Frame | End)]


def chunk_of(deltas: Sequence[Delta], index: int = 0) -> Chunk:
    """The deltas as one value."""
    tokens = [delta for delta in deltas if isinstance(delta, TokenDelta)]
    return Chunk(
        text="".join(delta.text for delta in deltas if isinstance(delta, TextDelta)),
        token_ids=[token for delta in tokens for token in delta.token_ids],
        tool_calls=_joined(delta for delta in deltas if isinstance(delta, ToolCall)),
        logprobs=[entry for delta in tokens for entry in delta.logprobs],
        prompt_logprobs=[entry for delta in tokens for entry in delta.prompt_logprobs],
        frame=next((delta for delta in reversed(deltas) if isinstance(delta, Frame)), None),
        index=index,
        reasoning_content="".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta)),
        prompt_progress=next((delta for delta in reversed(deltas) if isinstance(delta, PromptProgress)), None),
    )


def chunks_of(deltas: Sequence[Delta], index: int) -> list[Chunk]:
    """As Python's streams and OpenAI's have them: with reasoning and answer apart."""
    chunk = chunk_of(deltas, index)
    if chunk.reasoning_content and (chunk.text or chunk.tool_calls or chunk.frame):
        return [
            Chunk("", [], index=index, reasoning_content=chunk.reasoning_content),
            replace(chunk, reasoning_content=""),
        ]
    return [chunk] if chunk else []


def reply_in(deltas: Sequence[Delta]) -> Reply | None:
    """The reply, if these deltas end their answer."""
    return deltas[-1].reply if deltas and isinstance(deltas[-1], End) else None


def _joined(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    """One piece for each call."""
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [replace(own[0], arguments="".join(piece.arguments for piece in own)) for own in by_index.values()]
