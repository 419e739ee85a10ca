"""Anthropic's Messages API."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from unmask.frontend.chat import count_tokens, prepare_chat
from unmask.library.residents import Residents
from unmask.server.http.preparation import prepare
from unmask.server.protocols import routes
from unmask.server.protocols.messages.body import MessagesBody
from unmask.server.protocols.messages.writer import MESSAGE_SCHEMA, MessageWriter


def add_routes(app: FastAPI, models: Residents) -> None:
    async def create(request: Request, body: MessagesBody) -> Response:
        runtime = await routes.lease(request, models, body.model)
        writer = MessageWriter(body, runtime)
        return await routes.answer(request, runtime, writer, lambda: [prepare_chat(runtime, body.chat())])

    async def count(request: Request, body: MessagesBody) -> Response:
        runtime = await routes.lease(request, models, body.model)
        return JSONResponse({"input_tokens": await prepare(request, lambda: count_tokens(runtime, body.chat()))})

    routes.post(app, "/v1/messages", MessagesBody, create, MESSAGE_SCHEMA)
    routes.post(app, "/v1/messages/count_tokens", MessagesBody, count)
