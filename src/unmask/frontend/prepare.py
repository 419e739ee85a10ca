"""Turns an encoded prompt and its settings into an answer that is ready to start."""

import itertools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from unmask.backends.interface import Image, Sampling
from unmask.constraints.formats import Format, format_of
from unmask.constraints.grammar import Grammar
from unmask.constraints.penalties import penalised
from unmask.constraints.reasoning import Reasoning
from unmask.decoding.choose import open_decoder
from unmask.decoding.constraint import Constraint
from unmask.decoding.decoder import Decoder, GenerationParams
from unmask.errors import RequestError
from unmask.frontend.generation import Generation
from unmask.frontend.runtime import Runtime
from unmask.frontend.transcript import Shape, Transcript
from unmask.reply import Wake
from unmask.request import Settings
from unmask.text.stream import Detokeniser
from unmask.text.tool_calls import CallFormat, CallParser


@dataclass(frozen=True)
class Script:
    """What an answer is held to."""

    grammar: Grammar | None = None
    strict: bool = False  # the grammar covers the prose too, so a stop string could only spoil it
    calls: CallFormat | None = None
    reasoning: Reasoning | None = None
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, runtime: Runtime, form: Format | None) -> "Script":
        if form is None:
            return cls()
        grammar = Grammar(runtime.vocabulary, form.lark, form.param, "" if form.is_json else None)
        return cls(grammar, strict=True, warnings=[form.warning] if form.warning else [])


def prompted(
    runtime: Runtime,
    prompt: Sequence[int],
    settings: Settings,
    continues: bool,
    *,
    script: Script | None = None,
    decoder: Callable[[GenerationParams], Decoder] | None = None,
    images: Sequence[Image] = (),
    shape: Callable[[], Shape] | None = None,
    ends: Collection[int] = (),
    warnings: Sequence[str] = (),
) -> Callable[[Wake], Generation]:
    """`continues` says that the prompt is no conversation: the answer's text follows straight on from it. `ends` are
    extra end tokens, and `decoder` stands in for the request's decoding.

    All that can be refused, or takes time, happens here rather than at the start.
    """
    tokenizer, decoding = runtime.tokenizer, runtime.choose(settings.decoding)
    if settings.decoding == "auto" and settings.diffusion and "diffusion" in runtime.decodings:
        decoding = "diffusion"
    if continues:
        warnings = [*warnings, *_needing_a_conversation(settings, decoding)]
    script = script or Script.of(runtime, format_of(settings))
    if not all(0 <= token < runtime.vocabulary.size for token in settings.logit_bias):
        message = f"logit_bias names an unknown token; use ids from 0 to {runtime.vocabulary.size - 1}."
        raise RequestError(message, "logit_bias")
    warnings = [*warnings, *script.warnings, *_unapplied(settings, script, decoding)]
    stops = [] if script.strict else [stop for stop in settings.stop if stop]
    end_tokens = frozenset() if settings.ignore_eos and not script.grammar else tokenizer.end_tokens | set(ends)

    room = runtime.context - len(prompt)
    max_tokens = room if settings.max_tokens is None else min(settings.max_tokens, room)
    prediction = tokenizer.encode_text(settings.prediction[: 16 * room])[: 2 * room] if settings.prediction else ()
    if settings.logprobs:
        runtime.vocabulary.bytes_of(0)  # builds the index here, not on the engine's thread
    seeds = itertools.count(random.getrandbits(63) if settings.seed is None else settings.seed)

    def next_decoder() -> Decoder:
        constraint = script.grammar.constraint(end_tokens) if script.grammar else Constraint(end_tokens)
        if script.reasoning:
            constraint = script.reasoning.constraint(constraint, max_tokens, tokenizer.end_tokens)
        sampling = Sampling(
            settings.temperature,
            max(settings.top_k, 0),
            settings.top_p,
            next(seeds),
            min_p=settings.min_p,
            repetition_penalty=settings.repetition_penalty,
        )
        params = GenerationParams(
            prompt,
            max_tokens,
            sampling,
            penalised(constraint, settings, prompt),
            end_tokens,
            top=settings.top_logprobs,
            prediction=prediction,
            score_prompt=settings.logprobs and settings.echo,
            context=runtime.context,
            images=images,
            given=settings.model_fields_set,
        )
        if decoder:
            return decoder(params)
        return open_decoder(decoding, params, runtime.backend, settings.diffusion, settings.reasoning_effort)

    ready = [next_decoder() for _ in range(settings.n)]
    warnings += ready[0].warnings()

    def start(wake: Wake) -> Generation:
        transcript = Transcript(
            Detokeniser(tokenizer.decode, prompt if continues else ()),
            stops,
            CallParser(script.calls) if script.calls else None,
            shape() if shape else None,
        )
        generation = Generation(
            ready.pop(0) if ready else next_decoder(),
            transcript,
            wake,
            reuse=settings.cache_prompt,
            opening=tokenizer.decode(prompt, controls=True) if settings.echo else "",
            bytes_of=runtime.vocabulary.bytes_of if settings.logprobs else None,
            diffusing=settings.diffusing,
            warning=" ".join(warnings) or None,
        )
        runtime.engine.submit(generation.request)
        return generation

    return start


def _unapplied(settings: Settings, script: Script, decoding: str) -> Iterator[str]:
    if any(settings.stop) and script.strict:
        yield "stop is not applied: it could cut the answer short of its format."
    if settings.ignore_eos and script.grammar:
        yield "ignore_eos is not applied: the format decides where the answer ends."
    if settings.prediction and decoding != "verified":
        yield f"prediction is not applied: {decoding} decoding checks no drafts."


def _needing_a_conversation(settings: Settings, decoding: str) -> list[str]:
    if settings.tool_choice not in ("auto", "none"):
        raise RequestError("Tools need a conversation; send messages rather than a prompt.", "tool_choice")
    unused = {
        "tools": settings.tools,
        "reasoning_effort": settings.reasoning_effort not in (None, "instant") and decoding != "diffusion",
        "reasoning_summary": settings.reasoning_summary,
    }
    return [f"{name} is not applied: it needs a conversation." for name, asked in unused.items() if asked]
