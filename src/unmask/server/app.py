"""Puts one engine's routes together. `http/middleware.py` stands before them."""

from collections.abc import Mapping

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from unmask.engine import Load
from unmask.errors import UnavailableError, UnmaskError
from unmask.frontend.runtime import Runtime
from unmask.server import openapi
from unmask.server.http import errors
from unmask.server.playground import add_playground
from unmask.server.protocols import (
    chat,
    completions,
    decisions,
    fill,
    mercury,
    messages,
    models,
    responses,
    tokens,
    unsupported,
)


def create_app(runtime: Runtime) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="unmask", openapi_url=None, redirect_slashes=False)
    for kind in (UnmaskError, HTTPException, Exception):
        app.add_exception_handler(kind, errors.respond)
    app.add_exception_handler(ClientDisconnect, errors.hung_up)
    for protocol in (chat, completions, responses, messages, mercury, decisions, fill, tokens, models, unsupported):
        protocol.add_routes(app, runtime)
    add_playground(app)

    @app.get("/health")
    async def health() -> Response:
        if not runtime.engine.alive:
            raise UnavailableError("The engine has stopped; restart the server.")
        return JSONResponse({"status": "ok"})

    @app.get("/openapi.json")
    def document() -> Response:
        return JSONResponse(openapi.document(app))

    return app


class LocalService:
    """The routes over an engine in this process."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._app = create_app(runtime)
        self.model = runtime.checkpoint.name
        self.description = runtime.describe()

    async def answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    async def loads(self) -> Mapping[str, Load]:
        return {"0": self._runtime.engine.load()}
