"""The routes."""

import json
import re
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from unmask.errors import RequestError, UnmaskError
from unmask.request import parse
from unmask.runtime import Runtime
from unmask.server import faults
from unmask.server.exchange import Exchange
from unmask.server.wire import ChatBody, CompletionBody, Envelope, Json, model_card

MOST_BODY_BYTES = 16 << 20
_ALIASES = re.compile(r"mercury(-[\w.-]+)?|unmask|default")


def create_app(runtime: Runtime) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="unmask", openapi_url=None)
    for kind in (UnmaskError, HTTPException, Exception):
        app.add_exception_handler(kind, faults.respond)
    name = runtime.checkpoint.name
    card = model_card(name, runtime.context, int(time.time()))
    own_names = {own.lower() for own in (name, name.rpartition("/")[2], runtime.source)}

    def check_model(asked: str | None) -> None:
        if asked and asked.lower() not in own_names and not _ALIASES.fullmatch(asked.lower()):
            message = f"The model {asked!r:.100} is not loaded; ask for {name}."
            raise RequestError(message, "model", "model_not_found")

    async def generate(request: Request, kind: type[ChatBody | CompletionBody]) -> Response:
        def prepare(raw: bytes) -> tuple[ChatBody | CompletionBody, Envelope, list[int]]:
            body = parse(kind, _json_object(raw))
            assert isinstance(body, ChatBody | CompletionBody)
            check_model(body.model)
            envelope = Envelope(body, name)
            if isinstance(body, ChatBody):
                return body, envelope, runtime.encode_chat(body.messages)
            return body, envelope, runtime.encode_prompt(body.prompt)

        body, envelope, prompt = await run_in_threadpool(prepare, await _read_body(request))
        exchange, headers = Exchange(runtime, request, body, prompt), {"x-request-id": envelope.id}
        if body.stream:
            headers["cache-control"] = "no-cache"
            return StreamingResponse(exchange.events(envelope), headers=headers, media_type="text/event-stream")
        try:
            return JSONResponse(envelope.whole(await exchange.reply()), headers=headers)
        except Exception as error:  # left to the last handler, it would also cost the client its connection
            return await faults.respond(request, error)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionBody)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Json:
        check_model(asked)
        return card

    @app.get("/health")
    async def health() -> Response:
        if not runtime.engine.alive:
            raise HTTPException(503, "The engine has stopped; restart the server.")
        return JSONResponse({"status": "ok"})

    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                message = f"The request is larger than {MOST_BODY_BYTES >> 20} MB; shorten it."
                raise RequestError(message, code="request_too_large")
    except ClientDisconnect:
        raise RequestError("The request was cut short; send it again.") from None
    return bytes(body)


def _json_object(raw: bytes) -> Json:
    try:
        data = json.loads(raw)
    except RecursionError:
        raise RequestError("The request's JSON is nested too deeply; flatten it.") from None
    except ValueError as error:
        raise RequestError(f"The request is not valid JSON ({error}); correct it.") from None
    if not isinstance(data, dict):
        raise RequestError("The request is not a JSON object; send one.")
    return data
