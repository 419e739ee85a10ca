"""Puts one process's routes together. `http/middleware.py` stands before them."""

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from unmask.errors import UnavailableError, UnmaskError
from unmask.library.residents import Residents
from unmask.server import openapi
from unmask.server.http import errors
from unmask.server.http.leases import EndingLeases
from unmask.server.http.metrics import Loads
from unmask.server.playground import add_playground
from unmask.server.protocols import (
    chat,
    completions,
    decisions,
    fill,
    mercury,
    messages,
    models,
    ollama,
    responses,
    tokens,
    unsupported,
)

_PROTOCOLS = (chat, completions, responses, messages, mercury, ollama, decisions, fill, tokens, models, unsupported)


def create_app(residents: Residents) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="unmask", openapi_url=None, redirect_slashes=False)
    for kind in (UnmaskError, HTTPException, Exception):
        app.add_exception_handler(kind, errors.respond)
    app.add_exception_handler(ClientDisconnect, errors.hung_up)
    app.add_middleware(EndingLeases)
    for protocol in _PROTOCOLS:
        protocol.add_routes(app, residents)
    add_playground(app)

    @app.get("/health")
    async def health() -> Response:
        if not all(resident.runtime.engine.alive for resident in residents.loaded):
            raise UnavailableError("The engine has stopped; restart the server.")
        return JSONResponse({"status": "ok"})

    @app.get("/openapi.json")
    def document() -> Response:
        return JSONResponse(openapi.document(app))

    return app


class LocalService:
    """The routes over the engines of this process."""

    def __init__(self, residents: Residents) -> None:
        self._residents = residents
        self._app = create_app(residents)
        self.model = residents.default
        self.description = residents.description

    async def answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    async def loads(self) -> Loads:
        return {(resident.card.name, "0"): resident.runtime.engine.load() for resident in self._residents.loaded}
