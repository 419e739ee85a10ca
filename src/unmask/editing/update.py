"""Applies an abridged update to a file. A program merges them, and the model checks how it read doubtful comments."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unmask.cancellation import check_cancelled
from unmask.editing import defaults
from unmask.editing.context import opening
from unmask.editing.merging import Doubt, merge
from unmask.editing.tags import Update
from unmask.errors import RequestError
from unmask.frontend.choices import Choices
from unmask.frontend.deltas import Delta, End, TextDelta, TokenDelta
from unmask.frontend.generation_request import GenerationRequest
from unmask.frontend.interface import Notify, Prepared, Running
from unmask.frontend.prepare import PreparedGeneration
from unmask.frontend.runtime import Runtime
from unmask.reply import Frame, FrameToken, Reply, Timings, Usage
from unmask.request import Settings, StructuredOutputs

MAX_CHARACTERS = 4 << 20
MAX_LINES = 100_000
MAX_SYMBOLS = 600_000  # words and punctuation marks, each of which is a node of the syntax tree
MAX_QUESTIONS = 8

_SYMBOL = re.compile(r"\w{1,32}|\S")
_SLICE = re.compile(r"(?s).{1,32768}(?:\n(?=\S)|\Z)|.{1,32768}")  # tokenising takes a hundred times a text's size
_POLL_S = 0.1
_YES = " yes"
_NO = " no"
_EXAMPLES = (
    ("// other handlers", _YES),
    ("# Retry once if the server is busy", _NO),
    ("# setup as before", _YES),
    ("// Return the rest of the list", _NO),
    ("/* Keep the lock until the write ends */", _NO),
    ("# the parsing logic goes here", _YES),
    ("# Skip the header row", _NO),
    ("<!-- previous sections -->", _YES),
)
_LEANING = 1.5  # added to the logit of the program's own reading: a model that is unsure does not overrule it


def apply(runtime: Runtime, asked: Update, settings: Settings) -> Prepared:
    """Gives the whole merged file, or raises UnclearUpdateError. Nothing cuts it short, not even `max_tokens`."""
    began = time.perf_counter()
    settings, warnings = defaults.without_spoilers(settings, "logprobs", "top_logprobs")
    runtime.choose(settings.decoding)  # refuses a wrong one, whether or not the model is asked
    _check_size("file", asked.original)
    _check_size("update", asked.update)
    merged = merge(asked.original, asked.update)
    passes = _confirm(runtime, merged.doubts, settings)
    read = sum(len(tokens) for text in (asked.original, asked.update) for tokens in _tokens(runtime, text))
    written = [token for tokens in _tokens(runtime, merged.text) for token in tokens]
    timings = Timings(passes, 0.0, 0.0, round(1000 * (time.perf_counter() - began), 3))
    reply = Reply(
        merged.text, written, "stop", Usage(read, len(written), 0), timings, warning=" ".join(warnings) or None
    )
    return _Applied(reply, settings.diffusing)


def _check_size(name: str, text: str) -> None:
    is_too_long = len(text) > MAX_CHARACTERS or max(text.count("\n"), text.count("\r")) > MAX_LINES
    if is_too_long or (len(text) > MAX_SYMBOLS and _SYMBOL.subn("", text, MAX_SYMBOLS + 1)[1] > MAX_SYMBOLS):
        limits = f"{MAX_LINES:,} lines, {MAX_CHARACTERS >> 20} MB, or {MAX_SYMBOLS:,} words and punctuation marks"
        raise RequestError(f"The {name} is over {limits}; send a part of it.", "messages")


def _tokens(runtime: Runtime, text: str) -> Iterator[list[int]]:
    for piece in _SLICE.finditer(text):
        check_cancelled()
        yield runtime.tokenizer.encode_text(piece[0])


def _confirm(runtime: Runtime, doubts: Sequence[Doubt], settings: Settings) -> int:
    """Refuses the update unless the model reads each comment as the program did. Gives the forward passes that took.

    It waits here, since a refusal must come before a stream's status does.
    """
    if not doubts:
        return 0
    if len(doubts) > MAX_QUESTIONS:
        raise doubts[MAX_QUESTIONS].refusal
    news = threading.Event()
    answers = Choices([_question(runtime, doubt, settings) for doubt in doubts], lambda _: news.set())
    try:
        while not answers.replies:
            check_cancelled()
            news.wait(_POLL_S)
            news.clear()
            answers.drain()
    finally:
        answers.cancel()
    for doubt, answer in zip(doubts, answers.replies, strict=True):
        if answer.text.strip() != (_YES if doubt.is_marker else _NO).strip():
            raise doubt.refusal
    return sum(answer.timings.forward_passes for answer in answers.replies)


def _question(runtime: Runtime, doubt: Doubt, settings: Settings) -> Prepared:
    def asking(comment: str) -> str:
        return f"Comment: {comment}\nIs it a placeholder for code that is not shown?"

    encode = runtime.tokenizer.encode_text
    examples = "".join(f"{asking(comment)}{answer}\n\n" for comment, answer in _EXAMPLES)
    prompt = opening(runtime) + encode(examples + asking(doubt.comment))
    if len(prompt) + 2 * len(_YES) >= runtime.context:
        raise doubt.refusal
    telling = next(token for token in encode(_YES) if token not in encode(_NO))
    own = Settings(
        temperature=0,
        structured_outputs=StructuredOutputs(choice=[_YES, _NO]),
        logit_bias={telling: _LEANING if doubt.is_marker else -_LEANING},
        decoding=settings.decoding,
        diffusion=settings.diffusion,
        **settings.caching(),
    )
    return PreparedGeneration(runtime, GenerationRequest(prompt, own))


@dataclass(frozen=True)
class _Applied:
    """An answer that is whole before it starts."""

    reply: Reply
    diffusing: bool

    def start(self, notify: Notify) -> Running:
        notify(True)
        return self

    def drain(self) -> list[Delta]:
        reply = self.reply
        news: list[Delta] = [TextDelta(reply.text), TokenDelta(reply.token_ids)]
        if self.diffusing:
            whole = [FrameToken(reply.text, "given")]
            news.append(Frame(reply.text, 1.0, reply.timings.forward_passes, reply.timings.decode_ms, 0, whole))
        return [*news, End(reply)]

    def cancel(self) -> None:
        pass
