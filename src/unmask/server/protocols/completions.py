"""OpenAI's completions of raw prompts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from fastapi import FastAPI
from pydantic import Field, field_validator, model_validator

from unmask import editing
from unmask.errors import RequestError
from unmask.frontend.completion import prepare_completion
from unmask.frontend.interface import Prepared
from unmask.frontend.runtime import Runtime
from unmask.library.residents import Residents
from unmask.reply import Chunk, Logprob, Reply
from unmask.request import Json, Text, TextOrTokens
from unmask.server import openapi
from unmask.server.protocols.choices import Body, ChoicesWriter, add_route, spelling

MAX_ANSWERS = 64  # prompts times n


class CompletionBody(Body):
    prompts: list[TextOrTokens] = Field(alias="prompt", min_length=1, max_length=MAX_ANSWERS, fail_fast=True)
    suffix: Text | None = None
    add_special_tokens: bool = True
    max_tokens: int | None = Field(default=16, ge=0)
    temperature: float = Field(default=1.0, ge=0, le=2)

    @field_validator("prompts", mode="before")
    @classmethod
    def _batched(cls, prompt: Any) -> Any:
        return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]

    @model_validator(mode="before")
    @classmethod
    def _counted_logprobs(cls, data: Any) -> Any:
        """Here `logprobs` is the number of alternatives."""
        if isinstance(data, dict) and type(count := data.get("logprobs")) is int:
            return data | {"logprobs": True, "top_logprobs": count}
        return data


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    kind = "text_completion"
    chunk_kind = "text_completion"
    content_schema: ClassVar[Json] = {"text": openapi.STRING}

    def __init__(self, body: Body, runtime: Runtime) -> None:
        super().__init__(body, runtime)
        self._offsets = Counter[int]()  # for each choice, the characters that its logprobs have covered

    def _content(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _content_delta(self, chunk: Chunk, text: str | None, first: bool) -> Json:
        return {"text": text or ""}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.bytes)
        return {
            "tokens": [spelling(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                None if entry.logprob is None else {spelling(other): other.logprob for other in (*entry.top, entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def add_routes(app: FastAPI, models: Residents) -> None:
    add_route(app, models, "/v1/completions", CompletionBody, _prepare, CompletionWriter)


def _prepare(runtime: Runtime, body: CompletionBody) -> list[Prepared]:
    if len(body.prompts) * body.n > MAX_ANSWERS:
        raise RequestError(f"A request may have at most {MAX_ANSWERS} answers; send fewer prompts.", "n")
    if body.max_tokens == 0 and not body.echo:
        raise RequestError("max_tokens is 0, which asks for nothing; raise it, or add echo.", "max_tokens")
    return [
        editing.fim(runtime, prompt, body.suffix or "", body)
        if editing.asks_for_gap(prompt, body.suffix)
        else prepare_completion(runtime, prompt, body, body.add_special_tokens)
        for prompt in body.prompts
    ]
