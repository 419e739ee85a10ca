"""Adds routes that read and check their own bodies, off the event loop."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response

from unmask.errors import RequestError
from unmask.frontend.interface import Prepared
from unmask.frontend.runtime import Runtime
from unmask.request import CacheSettings, Fields, Json, parse
from unmask.server import openapi
from unmask.server.http import auth, limits, preparation
from unmask.server.http.bodies import json_object
from unmask.server.http.streaming import respond
from unmask.server.protocols.wire import ReplyWriter

# Hosted services' names mean the loaded model, so that a client needs only a new base URL. A hub name has a slash.
_HOSTED = "mercury gpt chatgpt codex o[1-9] davinci babbage text-davinci claude gemini grok codestral"
_ALIASES = re.compile(
    rf"({'|'.join(_HOSTED.split())})(-[\w.:@\[\]-]+)?|deepseek-(chat|reasoner)|mistral-\w+-latest|unmask|default"
)

Asked = TypeVar("Asked", bound=Fields)


def post(
    app: FastAPI,
    path: str,
    kind: type[Asked],
    handle: Callable[[Request, Asked], Awaitable[Response]],
    answer_schema: Json | None = None,
) -> None:
    """Adds a route whose JSON body is a `kind`. One with an `answer_schema` may also stream."""

    async def route(request: Request) -> Response:
        raw = await request.body()
        body = await preparation.prepare(request, lambda: parse(kind, json_object(raw)))
        if isinstance(body, CacheSettings):  # so that no two API keys share a cache, whatever salts they send
            client = auth.client_of(request.scope)
            body.cache_salt = hashlib.sha256(repr((client, body.cache_salt)).encode()).hexdigest()
        return await handle(request, body)

    app.post(path, openapi_extra=openapi.taking(kind, answer_schema))(route)


async def answer(
    request: Request, runtime: Runtime, writer: ReplyWriter, prepare: Callable[[], Sequence[Prepared]]
) -> Response:
    """`prepare` gives one entry for each answer. It may take time, and raises whatever must be a 4xx."""
    prepared = await preparation.prepare(request, prepare)
    limits.check_answers(len(prepared), runtime.engine.load().waiting)
    return await respond(request, writer, prepared)


def check_model(runtime: Runtime, asked: str | None) -> None:
    name = runtime.checkpoint.name
    own_names = {own.lower() for own in (name, name.rpartition("/")[2], runtime.source)}
    if asked and asked.lower() not in own_names and not _ALIASES.fullmatch(asked.lower()):
        raise RequestError(f"The model {asked!r:.100} is not loaded; ask for {name}.", "model", "model_not_found")
