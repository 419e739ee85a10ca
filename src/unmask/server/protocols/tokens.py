"""vLLM's routes between text and token ids."""

from typing import Annotated

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from unmask.errors import RequestError
from unmask.frontend.runtime import Runtime
from unmask.request import Fields, Text
from unmask.server.http.bodies import off_loop
from unmask.server.protocols.routes import check_model, post


class TokenizeBody(Fields):
    model: str | None = None
    prompt: Text = Field(max_length=4 << 20)
    add_special_tokens: bool = True


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0)]] = Field(max_length=1 << 20, fail_fast=True)


def add_routes(app: FastAPI, runtime: Runtime) -> None:
    async def tokenize(_: Request, body: TokenizeBody) -> Response:
        check_model(runtime, body.model)
        tokens = await off_loop(lambda: runtime.tokenizer.encode(body.prompt, body.add_special_tokens))
        return JSONResponse({"count": len(tokens), "max_model_len": runtime.context, "tokens": tokens})

    async def detokenize(_: Request, body: DetokenizeBody) -> Response:
        check_model(runtime, body.model)
        if max(body.tokens, default=0) >= (size := runtime.vocabulary.size):
            raise RequestError(f"tokens holds an unknown token; use ids from 0 to {size - 1}.", "tokens")
        return JSONResponse({"prompt": await off_loop(lambda: runtime.tokenizer.decode(body.tokens, controls=True))})

    post(app, "/tokenize", TokenizeBody, tokenize)
    post(app, "/detokenize", DetokenizeBody, detokenize)
