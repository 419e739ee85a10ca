"""Reads a request's body and checks it, off the event loop."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from unmask.errors import RequestError
from unmask.reply import Start
from unmask.request import Fields, Json, parse
from unmask.runtime import Runtime
from unmask.server.exchange import respond
from unmask.server.wire import Body, Envelope

MOST_BODY_BYTES = 16 << 20
_ALIASES = re.compile(r"mercury(-[\w.-]+)?|unmask|default")

Asked = TypeVar("Asked", bound=Fields)
AskedBody = TypeVar("AskedBody", bound=Body)


def post(app: FastAPI, path: str, kind: type[Asked], handle: Callable[[Request, Asked], Awaitable[Response]]) -> None:
    """Adds a route whose JSON body is a `kind`."""

    async def route(request: Request) -> Response:
        raw = await _read_body(request)
        return await handle(request, await run_in_threadpool(lambda: parse(kind, _json_object(raw))))

    app.post(path)(route)


def generating(
    app: FastAPI,
    runtime: Runtime,
    path: str,
    kind: type[AskedBody],
    prepare: Callable[[AskedBody], Start | Sequence[Start]],
) -> None:
    """Adds a route that answers. `prepare` may take time, and raises whatever the client must hear as a 4xx."""

    async def handle(request: Request, body: AskedBody) -> Response:
        check_model(runtime, body.model)
        envelope = Envelope(body, runtime.checkpoint.name)
        starts = await run_in_threadpool(prepare, body)
        return await respond(request, envelope, *(starts if isinstance(starts, Sequence) else [starts]))

    post(app, path, kind, handle)


def check_model(runtime: Runtime, asked: str | None) -> None:
    name = runtime.checkpoint.name
    own_names = {own.lower() for own in (name, name.rpartition("/")[2], runtime.source)}
    if asked and asked.lower() not in own_names and not _ALIASES.fullmatch(asked.lower()):
        raise RequestError(f"The model {asked!r:.100} is not loaded; ask for {name}.", "model", "model_not_found")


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
