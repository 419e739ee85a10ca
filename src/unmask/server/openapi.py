"""The OpenAPI document. Requests come from the classes that check them; the tests hold replies to what it says."""

from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from unmask.request import Json
from unmask.server.protocols.wire import Body

_STRING, _COUNT, _NUMBER = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "number"}
_MAYBE_STRING = {"type": ["string", "null"]}


def taking(kind: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    return {"body": kind}


def document(app: FastAPI) -> Json:
    routes = [route for route in app.routes if isinstance(route, APIRoute)]
    kinds = {route.path: route.openapi_extra["body"] for route in routes if route.openapi_extra}
    references, found = models_json_schema(
        [(kind, "validation") for kind in dict.fromkeys(kinds.values())], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {"/metrics": {"get": _operation({"text/plain": {"schema": _STRING}})}}
    for route in routes:
        kind = kinds.get(route.path)
        if kind and issubclass(kind, Body):
            operation = _operation(_json(_answer(kind.kind)) | {"text/event-stream": {}})
        else:
            operation = _operation(_json({"type": "object"}))
        if kind:
            operation["requestBody"] = {"required": True, "content": _json(references[kind, "validation"])}
        if names := route.param_convertors:
            operation["parameters"] = [{"name": n, "in": "path", "required": True, "schema": _STRING} for n in names]
        paths.setdefault(route.path_format, {}).update({method.lower(): operation for method in route.methods or ()})
    paths["/health"]["get"]["security"] = []
    error = _object(error=_object(message=_STRING, type=_STRING, param=_MAYBE_STRING, code=_MAYBE_STRING))
    return {
        "openapi": "3.1.0",
        "info": {"title": "unmask", "version": "1"},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {
            "schemas": found["$defs"] | {"Error": error},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(content: Json) -> Json:
    error = _json({"$ref": "#/components/schemas/Error"})
    return {
        "responses": {
            "200": {"description": "Success", "content": content},
            "4XX": {"description": "The request cannot be served as it stands", "content": error},
            "5XX": {"description": "The server failed, or is stopping", "content": error},
        }
    }


def _answer(kind: str) -> Json:
    message = _object(role={"const": "assistant"}, content=_MAYBE_STRING)
    text = {"text": _STRING} if kind == "text_completion" else {"message": message}
    choice = _object(index=_COUNT, finish_reason={"enum": ["stop", "length", "tool_calls"]}, **text)
    return _object(
        id=_STRING,
        object={"const": kind},
        created=_COUNT,
        model=_STRING,
        choices={"type": "array", "items": choice, "minItems": 1},
        usage=_object(prompt_tokens=_COUNT, completion_tokens=_COUNT, total_tokens=_COUNT),
        timings=_object(forward_passes=_COUNT, queue_ms=_NUMBER, prompt_ms=_NUMBER, decode_ms=_NUMBER),
    )


def _object(**required: Json) -> Json:
    return {"type": "object", "properties": required, "required": list(required)}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
