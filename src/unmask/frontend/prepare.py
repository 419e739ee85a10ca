"""Checks a `GenerationRequest` against the model, and opens a decoder for each of its answers."""

import copy
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from unmask.backends.interface import Sampling
from unmask.constraints.formats import format_of
from unmask.constraints.healing import Healing, extensions_of
from unmask.constraints.penalties import not_ending_before, penalised
from unmask.decoding.choose import Decoding
from unmask.decoding.constraint import Constraint
from unmask.decoding.decoder import Decoder, GenerationParams
from unmask.errors import RequestError
from unmask.frontend.generation import Generation
from unmask.frontend.generation_request import GenerationRequest, OutputRules
from unmask.frontend.interface import Notify, Running
from unmask.frontend.runtime import Runtime
from unmask.frontend.sampling_defaults import with_model_defaults
from unmask.frontend.thoughts import ThoughtReader
from unmask.frontend.transcript import Transcript
from unmask.frontend.validated import Validated
from unmask.request import Settings
from unmask.text.stream import Detokeniser, StopFilter
from unmask.text.tool_calls import CallParser


class PreparedGeneration:
    """All that can be refused, or takes time, happens on making one rather than at its start."""

    def __init__(self, runtime: Runtime, request: GenerationRequest) -> None:
        self._runtime = runtime
        self._decoding = _decoding_for(runtime, request.settings)
        may_penalise = request.is_chat and self._decoding != "diffusion"  # no diffusion sampler has a penalty
        settings = with_model_defaults(request.settings, runtime.checkpoint, may_penalise)
        self._request = request = replace(request, settings=settings)
        _check(runtime, request)
        self._rules = request.rules or OutputRules.of(runtime.vocabulary, format_of(settings))

        room = runtime.context - len(request.prompt)
        self._max_tokens = room if settings.max_tokens is None else min(settings.max_tokens, room)
        self._prediction = _encode_prediction(runtime, settings.prediction, room)
        self._stop_tokens = {} if self._rules.strict else _stop_tokens(runtime, settings)
        self._extensions = None if request.stump is None else extensions_of(request.stump, runtime.vocabulary)
        self._opening = runtime.tokenizer.decode(request.prompt, controls=True) if settings.echo else ""
        if settings.logprobs:
            runtime.vocabulary.bytes_of(0)  # builds the index here, not on the engine's thread

        self._seeds = itertools.count(random.getrandbits(63) if settings.seed is None else settings.seed)
        self._decoders = [self._open_decoder() for _ in range(settings.n)]
        self._warnings = [*request.warnings, *self._unapplied(), *self._decoders[0].warnings()]

    def start(self, notify: Notify) -> Running:
        generation = self.submit(notify)
        return Validated(generation, self._rules, self._opening) if self._rules.need_validating else generation

    def submit(self, notify: Notify) -> Generation:
        runtime = self._runtime
        settings = self._request.settings
        generation = Generation(
            self._decoders.pop(0) if self._decoders else self._open_decoder(),
            self._open_transcript(),
            self._open_thoughts(),
            notify,
            settings,
            opening=self._opening,
            bytes_of=runtime.vocabulary.bytes_of if settings.logprobs else None,
            warnings=self._warnings,
        )
        runtime.engine.submit(generation.request)
        return generation

    def _open_decoder(self) -> Decoder:
        request = self._request
        settings = request.settings
        end_tokens = self._end_tokens()
        sampling = Sampling(
            temperature=settings.temperature,
            top_k=max(settings.top_k, 0),
            top_p=settings.top_p,
            seed=next(self._seeds),
            min_p=settings.min_p,
            repetition_penalty=settings.repetition_penalty,
        )
        params = GenerationParams(
            prompt=request.prompt,
            max_tokens=self._max_tokens,
            sampling=sampling,
            constraint=self._constraint(end_tokens),
            end_tokens=end_tokens,
            top=settings.top_logprobs,
            prediction=self._prediction,
            draft_prompt=request.draft_prompt,
            cache_scope=settings.cache_salt,
            cache_prompt=settings.cache_prompt,
            score_prompt=settings.logprobs and settings.echo,
            context=self._runtime.context,
            images=request.images,
            given=settings.model_fields_set,
        )
        if request.open_decoder:
            return request.open_decoder(params)
        return self._runtime.open_decoder(self._decoding, params, settings.diffusion, settings.reasoning_effort)

    def _end_tokens(self) -> frozenset[int]:
        if self._request.settings.ignore_eos and not self._rules.grammar:
            return frozenset()
        return self._runtime.tokenizer.end_tokens | set(self._request.end_tokens)

    def _constraint(self, end_tokens: frozenset[int]) -> Constraint:
        request = self._request
        grammar = self._rules.grammar
        constraint = grammar.constraint(end_tokens) if grammar else Constraint(end_tokens)
        if self._extensions is not None:
            constraint = Healing(self._extensions, constraint)
        constraint = not_ending_before(request.settings.min_tokens, {*end_tokens, *self._stop_tokens}, constraint)
        if request.reasoning:
            constraint = request.reasoning.constraint(constraint, self._max_tokens, self._runtime.tokenizer.end_tokens)
        return penalised(constraint, request.settings, request.prompt)

    def _open_transcript(self) -> Transcript:
        request = self._request
        settings = request.settings
        decode = partial(self._runtime.tokenizer.decode, controls=not settings.skip_special_tokens)
        preceding = request.prompt if request.continues_text or not request.is_chat else ()
        stops = [] if self._rules.strict else [stop for stop in settings.stop if stop]
        return Transcript(
            Detokeniser(decode, preceding),
            StopFilter(stops, settings.include_stop_str_in_output),
            self._stop_tokens,
            CallParser(self._rules.calls) if self._rules.calls else None,
            copy.copy(request.text_filter),
        )

    def _open_thoughts(self) -> ThoughtReader | None:
        reasoning = self._request.reasoning
        if reasoning is None:
            return None
        return ThoughtReader(reasoning, self._max_tokens, Detokeniser(self._runtime.tokenizer.decode))

    def _unapplied(self) -> Iterator[str]:
        settings = self._request.settings
        if not self._request.is_chat:
            needing_chat = {
                "tools": settings.tools,
                "reasoning_effort": settings.reasoning_effort not in (None, "instant")
                and self._decoding != "diffusion",
                "reasoning_summary": settings.reasoning_summary,
            }
            yield from (f"{name} is not applied: it needs a conversation." for name, on in needing_chat.items() if on)
        if (any(settings.stop) or settings.stop_token_ids) and self._rules.strict:
            yield "stop is not applied: it could cut the answer short of its format."
        if settings.ignore_eos and self._rules.grammar:
            yield "ignore_eos is not applied: the format decides where the answer ends."
        if settings.prediction and self._decoding != "verified":
            yield f"prediction is not applied: {self._decoding} decoding checks no drafts."


def _decoding_for(runtime: Runtime, settings: Settings) -> Decoding:
    if settings.decoding == "auto" and settings.diffusion and "diffusion" in runtime.decodings:
        return "diffusion"
    return runtime.choose(settings.decoding)


def _check(runtime: Runtime, request: GenerationRequest) -> None:
    settings = request.settings
    if not request.is_chat and settings.tool_choice not in ("auto", "none"):
        raise RequestError("Tools need a conversation; send messages rather than a prompt.", "tool_choice")
    size = runtime.vocabulary.size
    for name in ("logit_bias", "stop_token_ids"):
        if not all(0 <= token < size for token in getattr(settings, name)):
            raise RequestError(f"{name} names an unknown token; use ids from 0 to {size - 1}.", name)


def _stop_tokens(runtime: Runtime, settings: Settings) -> dict[int, str | None]:
    """A control token leaves no text, so a stop string that spells one has to be caught by its id."""
    tokenizer = runtime.tokenizer
    spelt = {tokenizer.added[stop]: stop for stop in settings.stop if stop in tokenizer.added}
    controls = {token: stop for token, stop in spelt.items() if token in tokenizer.control_tokens}
    return dict.fromkeys(settings.stop_token_ids) | controls


def _encode_prediction(runtime: Runtime, prediction: str, room: int) -> Sequence[int]:
    """No more of it than an answer could use."""
    return runtime.tokenizer.encode_text(prediction[: 16 * room])[: 2 * room] if prediction else ()
