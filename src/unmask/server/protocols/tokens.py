"""vLLM's routes between text and token ids."""

from typing import Annotated

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from unmask.errors import RequestError
from unmask.frontend.runtime import Runtime
from unmask.library.residents import Residents
from unmask.request import Fields, Text
from unmask.server.http.preparation import prepare
from unmask.server.protocols.routes import lease, post


class TokenizeBody(Fields):
    model: str | None = None
    prompt: Text = Field(max_length=4 << 20)
    add_special_tokens: bool = True


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0)]] = Field(max_length=1 << 20, fail_fast=True)


def add_routes(app: FastAPI, models: Residents) -> None:
    async def tokenize(request: Request, body: TokenizeBody) -> Response:
        runtime = await lease(request, models, body.model)
        return Response(await prepare(request, lambda: _tokenized(runtime, body)), media_type="application/json")

    async def detokenize(request: Request, body: DetokenizeBody) -> Response:
        runtime = await lease(request, models, body.model)
        return await prepare(request, lambda: JSONResponse({"prompt": _detokenized(runtime, body.tokens)}))

    post(app, "/tokenize", TokenizeBody, tokenize)
    post(app, "/detokenize", DetokenizeBody, detokenize)


def _tokenized(runtime: Runtime, body: TokenizeBody) -> bytes:
    """The JSON is written piece by piece, since a list of millions of ids would take ten times its size."""
    count = 0
    pieces = []
    for tokens in filter(None, runtime.tokenizer.encode_in_pieces(body.prompt, body.add_special_tokens)):
        count += len(tokens)
        pieces.append(",".join(map(str, tokens)).encode())
    return b'{"count":%d,"max_model_len":%d,"tokens":[%b]}' % (count, runtime.context, b",".join(pieces))


def _detokenized(runtime: Runtime, tokens: list[int]) -> str:
    size = runtime.vocabulary.size
    if max(tokens, default=0) >= size:
        raise RequestError(f"tokens holds an unknown token; use ids from 0 to {size - 1}.", "tokens")
    return runtime.tokenizer.decode(tokens, controls=True)
