"""Chat, completions, tokens and the model list."""

import time
from typing import Annotated, Any, ClassVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, field_validator, model_validator

from unmask import editing
from unmask.errors import RequestError
from unmask.frontend import blanks, conversation
from unmask.frontend.runtime import Runtime
from unmask.reply import Start
from unmask.request import Conversation, Fields, Json, Text, TextOrTokens
from unmask.server.http.bodies import off_loop
from unmask.server.http.parsing import check_model, generating, post
from unmask.server.protocols.wire import Body

MAX_ANSWERS = 64  # prompts times n
_SAMPLING = "temperature top_p top_k min_p seed stop presence_penalty frequency_penalty repetition_penalty logit_bias"


class ChatBody(Conversation, Body):
    pass


class CompletionBody(Body):
    kind: ClassVar[str] = "text_completion"

    prompts: list[TextOrTokens] = Field(alias="prompt", min_length=1, max_length=MAX_ANSWERS, fail_fast=True)
    suffix: Text | None = None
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


class TokenizeBody(Fields):
    model: str | None = None
    prompt: Text = Field(max_length=4 << 20)
    add_special_tokens: bool = True


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0)]] = Field(max_length=1 << 20, fail_fast=True)


def add_routes(app: FastAPI, runtime: Runtime) -> None:
    card = _model_card(runtime)

    def complete(body: CompletionBody) -> list[Start]:
        if len(body.prompts) * body.n > MAX_ANSWERS:
            raise RequestError(f"A request may have at most {MAX_ANSWERS} answers; send fewer prompts.", "n")
        if body.max_tokens == 0 and not body.echo:
            raise RequestError("max_tokens is 0, which asks for nothing; raise it, or add echo.", "max_tokens")
        return [editing.complete(runtime, prompt, body.suffix, body) for prompt in body.prompts]

    async def tokenize(_: Request, body: TokenizeBody) -> Response:
        check_model(runtime, body.model)
        tokens = await off_loop(lambda: runtime.tokenizer.encode(body.prompt, body.add_special_tokens))
        return JSONResponse({"count": len(tokens), "max_model_len": runtime.context, "tokens": tokens})

    async def detokenize(_: Request, body: DetokenizeBody) -> Response:
        check_model(runtime, body.model)
        if max(body.tokens, default=0) >= (size := runtime.vocabulary.size):
            raise RequestError(f"tokens holds an unknown token; use ids from 0 to {size - 1}.", "tokens")
        return JSONResponse({"prompt": await off_loop(lambda: runtime.tokenizer.decode(body.tokens, controls=True))})

    async def models() -> Json:
        return {"object": "list", "data": [card]}

    async def model(asked: str) -> Json:
        check_model(runtime, asked)
        return card

    generating(app, runtime, "/v1/chat/completions", ChatBody, lambda b: conversation.chat(runtime, b.messages, b))
    generating(app, runtime, "/v1/completions", CompletionBody, complete)
    post(app, "/tokenize", TokenizeBody, tokenize)
    post(app, "/detokenize", DetokenizeBody, detokenize)
    for route in ("", "/chat/completions", "/fim/completions", "/edit/completions"):
        app.get(f"/v1{route}/models")(models)
    app.get("/v1/models/{asked:path}")(model)


def _model_card(runtime: Runtime) -> Json:
    """With the fields of both OpenAI's list and Mercury's."""
    endpoints = [f"{kind}completions" for kind in ("chat.", "", "fim.", "edit.", "apply.")]
    if not runtime.tokenizer.template.exists:
        endpoints = ["completions", "fim.completions"]
    return {
        "id": runtime.checkpoint.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "unmask",
        "name": runtime.checkpoint.name,
        "context_length": runtime.context,
        "max_output_length": runtime.context - 1,
        "input_modalities": ["text", "image"] if runtime.checkpoint.architecture.takes_images else ["text"],
        "output_modalities": ["text"],
        "pricing": {"prompt": "0", "completion": "0"},
        "supported_endpoints": [*endpoints, "fill"] if blanks.can_fill(runtime) else endpoints,
        "supported_features": ["tools", "json_mode", "structured_outputs"],
        "supported_sampling_parameters": _SAMPLING.split(),
        "decoding": runtime.decoding,
        "decodings": runtime.decodings,
    }
