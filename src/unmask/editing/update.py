"""Applies an abridged update to a file. A program merges them, and the model settles the joins that are in doubt."""

import textwrap
import time
from collections.abc import Sequence
from dataclasses import dataclass

from unmask.editing import defaults
from unmask.editing.context import opening, unix
from unmask.editing.merging import Doubt, Merge, merge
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
MAX_QUESTIONS = 16

_QUOTED = 400  # characters of each side
_YES, _NO = " yes", " no"
_EXAMPLES = (
    ("timeout = 30", "timeout_seconds = 45", _YES),
    ('print("saved")', "file.close()", _NO),
    ("import os", "import json", _NO),
    ("total += price", "total += price * count", _YES),
    ("# Sorts by name.", "# Sorts by name, then by age.", _YES),
    ("app.use(logger);", "app.use(cors());", _NO),
    ("return cache[key]", "if key not in cache:\n    cache[key] = load(key)", _NO),
    ("log.warn(`retry ${n}`)", "logger.warning(`retrying ${n} of ${limit}`)", _YES),
)
# Added to the logit of yes, by the program's own guess: a model that is unsure does not overrule it.
_LEANING = {True: 0.3, False: -0.7}


def apply(runtime: Runtime, asked: Update, settings: Settings) -> Prepared:
    """Gives the whole merged file. Nothing cuts it short, not even `max_tokens`."""
    settings, warnings = defaults.without_spoilers(settings, "logprobs", "top_logprobs")
    runtime.choose(settings.decoding)  # refuses a wrong one, whether or not the model is asked
    for name, text in (("file", asked.original), ("update", asked.update)):
        if len(text) > MAX_CHARACTERS or max(text.count("\n"), text.count("\r")) > MAX_LINES:
            message = f"The {name} is over {MAX_LINES:,} lines or {MAX_CHARACTERS >> 20} MB; send a part of it."
            raise RequestError(message, "messages")
    merged = merge(asked.original, asked.update)
    questions = {
        doubt: asking for doubt in merged.doubts[:MAX_QUESTIONS] if (asking := _question(runtime, doubt, settings))
    }
    read = len(runtime.tokenizer.encode_text(asked.original)) + len(runtime.tokenizer.encode_text(asked.update))
    parts = [runtime.tokenizer.encode_text(part if isinstance(part, str) else part.text) for part in merged.pieces]
    return _PreparedApply(merged, parts, questions, read, warnings, settings.diffusing)


def _question(runtime: Runtime, doubt: Doubt, settings: Settings) -> Prepared | None:
    """None if the model's context is too small for it."""

    def asking(old: str, new: str) -> str:
        old, new = (textwrap.dedent(unix(side[:_QUOTED])).strip() for side in (old, new))
        return f"Old:\n{old}\nNew:\n{new}\nIs the new code an edited version of the old?"

    encode = runtime.tokenizer.encode_text
    examples = "".join(f"{asking(old, new)}{answer}\n\n" for old, new, answer in _EXAMPLES)
    prompt = opening(runtime) + encode(examples + asking(doubt.text, doubt.rival))
    if len(prompt) + 2 * len(_YES) >= runtime.context:
        return None
    telling = next(token for token in encode(_YES) if token not in encode(_NO))
    own = Settings(
        temperature=0,
        structured_outputs=StructuredOutputs(choice=[_YES, _NO]),
        logit_bias={telling: _LEANING[doubt.likely_replaced]},
        decoding=settings.decoding,
        diffusion=settings.diffusion,
        **settings.caching(),
    )
    return PreparedGeneration(runtime, GenerationRequest(prompt, own))


@dataclass(frozen=True)
class _PreparedApply:
    merged: Merge
    parts: Sequence[list[int]]  # the tokens of each piece of the merge
    questions: dict[Doubt, Prepared]
    read: int  # tokens
    warnings: Sequence[str]
    diffusing: bool

    def start(self, notify: Notify) -> Running:
        return _RunningApply(self, notify)


class _RunningApply:
    def __init__(self, prepared: _PreparedApply, notify: Notify) -> None:
        self._prepared = prepared
        self._merged = prepared.merged
        self._questions = prepared.questions
        self._began = time.perf_counter()
        self._answers = Choices(list(prepared.questions.values()), notify)
        self.cancel = self._answers.cancel
        if not prepared.questions:
            notify(True)

    def drain(self) -> list[Delta]:
        self._answers.drain()
        if len(answers := self._answers.replies) < len(self._questions):
            return []
        verdicts = {
            doubt: answer.text.strip() == _YES.strip() for doubt, answer in zip(self._questions, answers, strict=True)
        }
        replaced = {doubt for doubt in self._merged.doubts if verdicts.get(doubt, doubt.likely_replaced)}
        text = self._merged.text(replaced)
        pieces = zip(self._merged.pieces, self._prepared.parts, strict=True)
        tokens = [token for piece, own in pieces if piece not in replaced for token in own]

        passes = sum(answer.timings.forward_passes for answer in answers)
        elapsed = round(1000 * (time.perf_counter() - self._began), 3)
        reply = Reply(
            text,
            tokens,
            "cancelled" if any(answer.finish_reason == "cancelled" for answer in answers) else "stop",
            Usage(self._prepared.read, len(tokens), 0),
            Timings(passes, 0.0, 0.0, elapsed),
            warning=" ".join([*self._prepared.warnings, *self._merged.warnings, *self._guesses(replaced)]) or None,
        )
        news: list[Delta] = [TextDelta(text), TokenDelta(tokens)]
        if self._prepared.diffusing:
            news.append(Frame(text, 1.0, passes, elapsed, 0, [FrameToken(text, "given")]))
        return [*news, End(reply)]

    def _guesses(self, replaced: set[Doubt]) -> list[str]:
        """So that no line goes on a guess without a word."""
        notes = [f"{doubt.row + 1} ({'replaced' if doubt in replaced else 'kept'})" for doubt in self._merged.doubts]
        return [f"The update was unclear about the original at line {', '.join(notes)}; check it."] if notes else []
