"""Adds routes that read and check their own bodies, off the event loop."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response

from unmask.errors import RequestError
from unmask.frontend.interface import Prepared
from unmask.frontend.runtime import Runtime
from unmask.library import names
from unmask.library.records import Card
from unmask.library.residents import Residents
from unmask.request import CacheSettings, Fields, Json, parse
from unmask.server import openapi
from unmask.server.http import auth, leases, limits, preparation
from unmask.server.http.bodies import json_object
from unmask.server.http.request_log import report_of
from unmask.server.http.streaming import respond
from unmask.server.protocols.wire import EVENTS, Framing, ReplyWriter

# Hosted services' names mean the default model, so that a client needs only a new base URL. A hub name has a slash.
_HOSTED = "mercury gpt chatgpt codex o[1-9] davinci babbage text-davinci claude gemini grok codestral"
_ALIASES = re.compile(
    rf"({'|'.join(_HOSTED.split())})(-[\w.:@\[\]-]+)?|deepseek-(chat|reasoner)|mistral-\w+-latest|unmask|default"
)
_MAX_NAME_CHARACTERS = 4096

Asked = TypeVar("Asked", bound=Fields)


def post(
    app: FastAPI,
    path: str,
    kind: type[Asked],
    handle: Callable[[Request, Asked], Awaitable[Response]],
    answer_schema: Json | None = None,
    stream_type: str = EVENTS.media_type,
) -> None:
    """Adds a route whose JSON body is a `kind`. One with an `answer_schema` may also stream."""

    async def route(request: Request) -> Response:
        raw = await request.body()
        body = await preparation.prepare(request, lambda: parse(kind, json_object(raw)))
        if isinstance(body, CacheSettings):  # so that no two API keys share a cache, whatever salts they send
            client = auth.client_of(request.scope)
            body.cache_salt = hashlib.sha256(repr((client, body.cache_salt)).encode()).hexdigest()
        return await handle(request, body)

    app.post(path, openapi_extra=openapi.taking(kind, answer_schema, stream_type))(route)


async def answer(
    request: Request,
    runtime: Runtime,
    writer: ReplyWriter,
    prepare: Callable[[], Sequence[Prepared]],
    framing: Framing = EVENTS,
) -> Response:
    """`prepare` gives one entry for each answer. It may take time, and raises whatever must be a 4xx."""
    prepared = await preparation.prepare(request, prepare)
    limits.check_answers(len(prepared), runtime.engine.load().waiting)
    return await respond(request, writer, prepared, framing)


async def lease(request: Request, models: Residents, asked: str | None, keep_alive_s: float | None = None) -> Runtime:
    """The model, loaded if need be. It stays until the request has ended."""
    name = model_name(models, asked)
    resident = await leases.lease(request, models, name)
    if keep_alive_s is not None:
        resident.keep_alive_s = keep_alive_s
    report_of(request.scope).model = name
    return resident.runtime


def card_for(models: Residents, asked: str | None) -> Card:
    name = model_name(models, asked)
    if not (card := next((card for card in models.cards() if card.name == name), None)):
        raise _not_found(models, name)
    return card


def model_name(models: Residents, asked: str | None) -> str:
    if asked and (name := models.name_for(asked[:_MAX_NAME_CHARACTERS])):
        return name
    if asked and not _ALIASES.fullmatch(asked.lower()):
        raise _not_found(models, asked[:_MAX_NAME_CHARACTERS])
    return models.default


def _not_found(models: Residents, asked: str) -> RequestError:
    if models.serves_all:
        problem = f"is not in the library; {names.how_to_pull(asked)} on the server, or ask for"
    else:
        problem = "is not served here; ask for one in /v1/models, such as"
    return RequestError(f"The model {asked!r:.100} {problem} {models.default}.", "model", "model_not_found")
