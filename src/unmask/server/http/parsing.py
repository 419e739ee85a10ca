"""Reads a request's body and checks it, off the event loop."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response

from unmask.errors import RequestError
from unmask.frontend.runtime import Runtime
from unmask.reply import Start
from unmask.request import Fields, parse
from unmask.server import openapi
from unmask.server.http import limits
from unmask.server.http.bodies import json_object, off_loop
from unmask.server.http.streaming import respond
from unmask.server.protocols.wire import Body, Envelope

_ALIASES = re.compile(r"mercury(-[\w.-]+)?|unmask|default")

Asked = TypeVar("Asked", bound=Fields)
AskedBody = TypeVar("AskedBody", bound=Body)


def post(app: FastAPI, path: str, kind: type[Asked], handle: Callable[[Request, Asked], Awaitable[Response]]) -> None:
    """Adds a route whose JSON body is a `kind`."""

    async def route(request: Request) -> Response:
        raw = await request.body()
        return await handle(request, await off_loop(lambda: parse(kind, json_object(raw))))

    app.post(path, openapi_extra=openapi.taking(kind))(route)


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
        prepared = await off_loop(lambda: prepare(body))
        starts = prepared if isinstance(prepared, Sequence) else [prepared]
        limits.check_answers(len(starts) * body.n, runtime.engine.load().waiting)
        return await respond(request, envelope, *starts)

    post(app, path, kind, handle)


def check_model(runtime: Runtime, asked: str | None) -> None:
    name = runtime.checkpoint.name
    own_names = {own.lower() for own in (name, name.rpartition("/")[2], runtime.source)}
    if asked and asked.lower() not in own_names and not _ALIASES.fullmatch(asked.lower()):
        raise RequestError(f"The model {asked!r:.100} is not loaded; ask for {name}.", "model", "model_not_found")
