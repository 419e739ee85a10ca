"""The OpenAPI document. Requests come from the classes that check them; the tests hold replies to what it says."""

from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from unmask.request import Json

STRING = {"type": "string"}
MAYBE_STRING = {"type": ["string", "null"]}
COUNT = {"type": "integer", "minimum": 0}
NUMBER = {"type": "number"}


def taking(kind: type[BaseModel], answer_schema: Json | None, stream_type: str) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    return {"body": kind, "answer": answer_schema, "stream": stream_type}


def document(app: FastAPI) -> Json:
    routes = [route for route in app.routes if isinstance(route, APIRoute)]
    kinds = {route.path: route.openapi_extra["body"] for route in routes if route.openapi_extra}
    references, found = models_json_schema(
        [(kind, "validation") for kind in dict.fromkeys(kinds.values())], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {"/metrics": {"get": _operation({"text/plain": {"schema": STRING}})}}
    for route in routes:
        kind = kinds.get(route.path)
        if route.openapi_extra and route.openapi_extra["answer"]:
            operation = _operation(_json(route.openapi_extra["answer"]) | {route.openapi_extra["stream"]: {}})
        else:
            operation = _operation(_json({"type": "object"}))
        if kind:
            operation["requestBody"] = {"required": True, "content": _json(references[kind, "validation"])}
        if names := route.param_convertors:
            operation["parameters"] = [{"name": n, "in": "path", "required": True, "schema": STRING} for n in names]
        paths.setdefault(route.path_format, {}).update({method.lower(): operation for method in route.methods or ()})
    paths["/health"]["get"]["security"] = []
    openai = object_of(error=object_of(message=STRING, type=STRING, param=MAYBE_STRING, code=MAYBE_STRING))
    anthropic = object_of(type={"const": "error"}, error=object_of(message=STRING, type=STRING))
    return {
        "openapi": "3.1.0",
        "info": {"title": "unmask", "version": "1"},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {
            "schemas": found["$defs"] | {"Error": {"anyOf": [openai, anthropic, object_of(error=STRING)]}},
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


def choices_schema(kind: str, content: Json) -> Json:
    choice = object_of(
        index=COUNT, finish_reason={"enum": ["stop", "length", "tool_calls", "function_call"]}, **content
    )
    return object_of(
        id=STRING,
        object={"const": kind},
        created=COUNT,
        model=STRING,
        choices={"type": "array", "items": choice, "minItems": 1},
        usage=object_of(prompt_tokens=COUNT, completion_tokens=COUNT, total_tokens=COUNT),
        timings=object_of(forward_passes=COUNT, queue_ms=NUMBER, prompt_ms=NUMBER, decode_ms=NUMBER),
    )


def object_of(**required: Json) -> Json:
    return {"type": "object", "properties": required, "required": list(required)}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
