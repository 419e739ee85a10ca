"""OpenAI's Responses API."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from unmask.errors import RequestError
from unmask.frontend.chat import count_tokens, prepare_chat
from unmask.frontend.interface import Prepared
from unmask.library.residents import Residents
from unmask.request import Json
from unmask.server.http.auth import client_of
from unmask.server.http.preparation import prepare
from unmask.server.protocols import routes
from unmask.server.protocols.responses.body import ResponsesBody
from unmask.server.protocols.responses.ids import HOME, new_id
from unmask.server.protocols.responses.store import ResponseStore
from unmask.server.protocols.responses.writer import RESPONSE_SCHEMA, ResponseWriter


def add_routes(app: FastAPI, models: Residents) -> None:
    store = ResponseStore()

    async def create(request: Request, body: ResponsesBody) -> Response:
        runtime = await routes.lease(request, models, body.model)
        client = client_of(request.scope)
        items: list[Json] = []

        def prepare_one() -> list[Prepared]:
            items.extend(store.conversation(client, body.previous_response_id, body.input))
            return [prepare_chat(runtime, body.chat(items))]

        def keep(response: Json) -> None:
            if body.store:
                store.put(client, items, response)

        writer = ResponseWriter(new_id(request.scope.get(HOME)), body, runtime, keep)
        return await routes.answer(request, runtime, writer, prepare_one)

    async def count(request: Request, body: ResponsesBody) -> Response:
        runtime = await routes.lease(request, models, body.model)

        def counted() -> int:
            items = store.conversation(client_of(request.scope), body.previous_response_id, body.input)
            return count_tokens(runtime, body.chat(items))

        return JSONResponse({"object": "response.input_tokens", "input_tokens": await prepare(request, counted)})

    routes.post(app, "/v1/responses", ResponsesBody, create, RESPONSE_SCHEMA)
    routes.post(app, "/v1/responses/input_tokens", ResponsesBody, count)

    @app.get("/v1/responses/{name}")
    async def retrieve(request: Request, name: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise RequestError("A stored response cannot be streamed again; leave stream out.", "stream")
        return Response(store.get(client_of(request.scope), name), media_type="application/json")

    @app.delete("/v1/responses/{name}")
    async def delete(request: Request, name: str) -> Response:
        store.delete(client_of(request.scope), name)
        return JSONResponse({"id": name, "object": "response", "deleted": True})
