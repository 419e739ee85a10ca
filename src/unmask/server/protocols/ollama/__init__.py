"""Ollama's API."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from unmask import editing
from unmask.frontend.chat import prepare_chat
from unmask.frontend.completion import prepare_completion
from unmask.frontend.interface import Prepared
from unmask.frontend.runtime import Runtime
from unmask.library.residents import Residents
from unmask.server.protocols import routes
from unmask.server.protocols.ollama import models as listing
from unmask.server.protocols.ollama.body import OllamaChatBody, OllamaGenerateBody
from unmask.server.protocols.ollama.writer import ANSWER_SCHEMA, LineWriter
from unmask.server.protocols.wire import JSON_LINES, Framing, line


def add_routes(app: FastAPI, models: Residents) -> None:
    async def answer(request: Request, body: OllamaChatBody | OllamaGenerateBody) -> Response:
        began = time.perf_counter()
        if body.is_empty and body.keep_alive == 0:
            name = routes.model_name(models, body.model)
            await models.unload(name)
            return JSONResponse(LineWriter(body, name, began).without_answer("unload"))
        runtime = await routes.lease(request, models, body.model, body.keep_alive)
        if isinstance(body, OllamaGenerateBody) and not runtime.tokenizer.template.exists:
            body.raw = True
        writer = LineWriter(body, runtime.checkpoint.name, began)
        if body.is_empty:
            return JSONResponse(writer.without_answer("load"))
        framing = Framing(JSON_LINES, keep_alive=line(writer.nothing()), no_news=line(writer.nothing()))
        return await routes.answer(request, runtime, writer, lambda: [_prepare(runtime, body)], framing)

    routes.post(app, "/api/chat", OllamaChatBody, answer, ANSWER_SCHEMA, JSON_LINES)
    routes.post(app, "/api/generate", OllamaGenerateBody, answer, ANSWER_SCHEMA, JSON_LINES)
    listing.add_routes(app, models)


def _prepare(runtime: Runtime, body: OllamaChatBody | OllamaGenerateBody) -> Prepared:
    if isinstance(body, OllamaChatBody) or body.is_chat:
        return prepare_chat(runtime, body.chat())
    settings = body.completion()
    if editing.asks_for_gap(body.prompt, body.suffix or None):
        return editing.fim(runtime, body.prompt, body.suffix, settings)
    return prepare_completion(runtime, body.prompt, settings)
