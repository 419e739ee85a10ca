"""Fills blanks in given text, and the gap between a prefix and a suffix."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self
from weakref import WeakKeyDictionary

from pydantic import ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from unmask.constraints.grammar import Vocabulary
from unmask.decoding.decoder import GenerationParams
from unmask.decoding.diffusion.characters import Characters
from unmask.decoding.diffusion.gaps import Cell, Gap, GapDecoder, GapState
from unmask.decoding.diffusion.settings import parts_for, refusal
from unmask.errors import RequestError
from unmask.frontend.deltas import Delta, End, TextDelta, TokenDelta
from unmask.frontend.frames import MASK
from unmask.frontend.generation import Generation
from unmask.frontend.generation_request import GenerationRequest
from unmask.frontend.interface import Notify, Prepared, Running
from unmask.frontend.prepare import PreparedGeneration
from unmask.frontend.runtime import Runtime
from unmask.loading.tokenizer import Tokenizer
from unmask.reply import Frame, FrameToken
from unmask.request import Fields, Settings, Text, at_most
from unmask.text.stream import Detokeniser

MAX_BLANKS = 64
_BLANK_TOKENS = 8  # at most, unless the request says otherwise
_GAP_TOKENS = 64
GAP_ROOM = _GAP_TOKENS + 4  # with the tokens that open and close a text

_UNDERSCORES = re.compile("_{3,}")
_NEVER_DOUBLED = re.compile(r" [^\W\d_]+|[,.]")  # as a token: a word or its start, a comma or a full stop
# Settings that hold an answer to a format, and those that make sense only for one that runs on.
_FORMATS = ("response_format", "structured_outputs", "tools", "echo")
_RUNNING_ON = ("stop", "logprobs", "top_logprobs")

_CHARACTERS: WeakKeyDictionary[Vocabulary, Characters | None] = WeakKeyDictionary()


class Blank(Fields):
    model_config = ConfigDict(extra="forbid")

    min_tokens: int = Field(default=1, ge=0)
    max_tokens: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens")
        return self


_Part = Annotated[
    Annotated[Text, Tag("text")] | Annotated[Blank, at_most(16), Tag("blank")],
    Discriminator(lambda part: "text" if isinstance(part, str) else "blank"),
]


class Fill(Settings):
    """Here `max_tokens` is for each blank."""

    text: list[_Part] = Field(max_length=16 * MAX_BLANKS, fail_fast=True)
    temperature: float = Field(default=0, ge=0, le=2)

    @field_validator("text", mode="before")
    @classmethod
    def _split(cls, text: Any) -> Any:
        if not isinstance(text, str):
            return text
        return [part for given in _UNDERSCORES.split(text, MAX_BLANKS + 1) for part in (given, Blank())][:-1]

    @field_validator("text")
    @classmethod
    def _has_blanks(cls, parts: list[str | Blank]) -> list[str | Blank]:
        if not 1 <= sum(isinstance(part, Blank) for part in parts) <= MAX_BLANKS:
            raise ValueError(f"it needs from 1 to {MAX_BLANKS} blanks, each written ___")
        return parts


def can_fill(runtime: Runtime) -> bool:
    model = runtime.backend.architecture.diffusion
    return model is not None and (model.attention == "full" or model.opening is not None)


def fill(runtime: Runtime, asked: Fill) -> Prepared:
    """The reply holds the whole text."""
    given = [""]
    lengths = []
    for part in asked.text:
        if isinstance(part, str):
            given[-1] += part
        else:
            given.append("")
            max_tokens = part.max_tokens or max(part.min_tokens, asked.max_tokens or _BLANK_TOKENS)
            lengths.append((part.min_tokens, max_tokens))
    _refuse(asked, _RUNNING_ON)
    text = _Text(runtime, given, lengths, "text")
    request = text.request(asked.model_copy(update={"max_tokens": None}))
    return _PreparedFill(PreparedGeneration(runtime, request), text)


def gap(runtime: Runtime, prefix: str, suffix: str, settings: Settings, warnings: Sequence[str] = ()) -> Prepared:
    """The reply holds only the middle, which may be empty."""
    text = _Text(runtime, [prefix, suffix], [(0, _GAP_TOKENS)], "prompt")
    request = replace(text.request(settings), text_filter=_Joint(prefix.endswith(" ")), warnings=warnings)
    return PreparedGeneration(runtime, request)


def _refuse(settings: Settings, names: Sequence[str]) -> None:
    for name in names:
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise RequestError(f"{name} cannot be applied to a gap in a text; leave it out.", name)


def _first_text(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    """Of the first token, as it reads within a text: alone, it might lose its space."""
    return Detokeniser(tokenizer.decode, tokens[:1]).add(tokens[0]) if tokens else ""


def _characters_of(vocabulary: Vocabulary) -> Characters | None:
    if vocabulary not in _CHARACTERS:
        try:
            _CHARACTERS[vocabulary] = Characters([_spelling(vocabulary, token) for token in range(vocabulary.size)])
        except RequestError:  # a tokenizer that does not work in bytes never splits a character
            _CHARACTERS[vocabulary] = None
    return _CHARACTERS[vocabulary]


def _spelling(vocabulary: Vocabulary, token: int) -> bytes:
    """llguidance keeps the byte 0xFF as a mark of its own, and spells that token as nothing."""
    return vocabulary.bytes_of(token) or b"\xff" * (vocabulary.tokenizer.decode([token]) == "\ufffd")


@dataclass
class _Joint:
    """A word's token brings its own space, so the model is not shown one that stands just before a gap."""

    space_given: bool
    stopped = False

    def add(self, text: str) -> str:
        if not self.space_given or not text:
            return text
        self.space_given = False
        return text.removeprefix(" ")

    def finish(self, whole: bool) -> str:
        return ""


class _Text:
    """Given parts with a gap between each two. They are tokenised for the model alone, and never decoded again."""

    def __init__(self, runtime: Runtime, given: Sequence[str], lengths: Sequence[tuple[int, int]], param: str) -> None:
        model = runtime.backend.architecture.diffusion
        tokenizer = runtime.tokenizer
        if model is None or not can_fill(runtime):
            remedy = "to fill one, use smol-diffusion, RoBERTa, LLaDA or Dream"
            message = f"{runtime.checkpoint.name} does not see past a gap; {remedy}."
            raise RequestError(message, "model", "unsupported_endpoint")
        self._runtime = runtime
        self._model = model
        self._given = given
        if sum(map(len, given)) > runtime.context * tokenizer.longest_token:
            raise self._too_long(param)

        shown = [*(part.removesuffix(" ") for part in given[:-1]), given[-1]]
        opening = tokenizer.encode("")[: -len(model.closing) or None] if model.opening is None else [model.opening]
        # A gap at either end of the text still needs a neighbour.
        boundary = sorted(tokenizer.end_tokens)[:1] or [0]
        self._before = opening + tokenizer.encode_text(shown[0]) or boundary
        self._gaps = []
        for index, (min_tokens, max_tokens) in enumerate(lengths, 1):
            text = shown[index]
            closing = []
            if index == len(lengths):
                closing = list(model.closing) or boundary * (not text)
            after = tokenizer.encode_text(text) + closing
            after_nothing = tokenizer.encode_text(" " * given[index - 1].endswith(" ") + text) + closing
            repeats = after[:1] if _NEVER_DOUBLED.fullmatch(_first_text(tokenizer, after)) else []
            self._gaps.append(Gap(min_tokens, max_tokens, after, after_nothing, repeats))
        longest = sum(max(gap.max_tokens + len(gap.after), len(gap.after_nothing)) for gap in self._gaps)
        if len(self._before) + longest > runtime.context:
            raise self._too_long(param)

    def request(self, settings: Settings) -> GenerationRequest:
        runtime = self._runtime
        _refuse(settings, _FORMATS)
        parts = parts_for(runtime.backend.architecture, settings.diffusion, settings.reasoning_effort)
        if parts.canvas_length:
            raise refusal("canvas_length", "does not apply, since the text is the canvas; leave it out")
        banned = runtime.tokenizer.control_tokens | runtime.tokenizer.end_tokens
        characters = _characters_of(runtime.vocabulary)

        def decoder(params: GenerationParams) -> GapDecoder:
            return GapDecoder(params, self._model, parts, self._before, self._gaps, banned, characters)

        # The prompt is all that is given, ordered so that the answer follows on from it.
        prompt = [token for gap in self._gaps for token in gap.after] + self._before
        return GenerationRequest(prompt, settings, open_decoder=decoder)

    def places(self, state: GapState) -> Iterator[tuple[FrameToken, list[FrameToken]]]:
        """Each given part, with the gap after it."""
        preceding = self._before
        for given, gap, cells in zip(self._given, self._gaps, state.gaps, strict=False):
            yield FrameToken(given, "given"), self._spelt(cells, preceding, _Joint(given.endswith(" ")))
            preceding = [*preceding[-4:], *(cell.token for cell in cells if cell), *gap.after]
        yield FrameToken(self._given[-1], "given"), []

    def _spelt(self, cells: Sequence[Cell | None], preceding: Sequence[int], joint: _Joint) -> list[FrameToken]:
        detokeniser = Detokeniser(self._runtime.tokenizer.decode, preceding)
        places = []
        for index, cell in enumerate(cells, 1):
            if cell is None:
                places.append(FrameToken(joint.add(MASK), "masked"))
                continue
            text = detokeniser.add(cell.token) + (detokeniser.finish() if index == len(cells) else "")
            drafted = FrameToken(joint.add(text), "drafted", cell.confidence)
            places.append(replace(drafted, state="settled", settled_in=cell.filled_in) if cell.final else drafted)
        return places

    def _too_long(self, param: str) -> RequestError:
        message = f"The text and its gaps at their longest exceed the context of {self._runtime.context} tokens"
        return RequestError(f"{message}; shorten them.", param, "context_length_exceeded")


@dataclass(frozen=True)
class _PreparedFill:
    generation: PreparedGeneration
    text: _Text

    def start(self, notify: Notify) -> Running:
        return _RunningFill(self.generation.submit(notify), self.text)


class _RunningFill:
    """Puts the given text around a generation's tokens. A blank is streamed once it and those before it are full."""

    def __init__(self, generation: Generation, text: _Text) -> None:
        self._generation = generation
        self._text = text
        self._sent_characters = 0
        self._sent_tokens = 0
        self.cancel = generation.cancel

    def drain(self) -> list[Delta]:
        deltas = self._generation.drain()
        decoder = self._generation.request.decoder
        assert isinstance(decoder, GapDecoder)
        state = decoder.state
        parts = list(self._text.places(state))
        final = ""
        blanks = []
        for given, places in parts:
            final += given.text
            if not state.sized or any(place.state != "settled" for place in places):
                break
            blanks.append("".join(place.text for place in places))
            final += blanks[-1]
        # The generation has the tokens in the order in which they were settled.
        tokens = [cell.token for cells in state.gaps[: len(blanks)] for cell in cells if cell]

        news: list[Delta] = []
        if len(final) > self._sent_characters:
            news.append(TextDelta(final[self._sent_characters :]))
        if len(tokens) > self._sent_tokens:
            news.append(TokenDelta(tokens[self._sent_tokens :]))
        self._sent_characters = len(final)
        self._sent_tokens = len(tokens)
        for delta in deltas:
            match delta:
                case Frame():
                    news.append(_canvas(delta, state, [own for given, gap in parts for own in (given, *gap)]))
                case End(reply):
                    news.append(End(replace(reply, text=final, token_ids=tokens, blanks=blanks[: len(state.gaps)])))
        return news


def _canvas(frame: Frame, state: GapState, places: Sequence[FrameToken]) -> Frame:
    cells = [cell for gap in state.gaps for cell in gap]
    progress = 1.0 if frame.progress == 1 else sum(cell is not None for cell in cells) / (len(cells) + 1)
    tokens = [place for place in places if place.text or place.state != "given"]
    return Frame("".join(token.text for token in tokens), progress, state.passes, frame.elapsed_ms, 0, tokens)
