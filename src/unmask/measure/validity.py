"""Whether an answer is what its request asked for: whole, and true to the request's own schemas and tools."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from unmask.measure.records import parse_json
from unmask.measure.sample import Sample
from unmask.measure.sse import Json

CUT = "it was cut off by the token limit"


def check_schema(schema: Any) -> None:
    """Raises ValueError for a schema that no answer could be judged by."""
    _validator(json.dumps(schema))


def response_schema(request: Json) -> Any:
    """The schema that its `response_format` demands, or None."""
    match request.get("response_format"):
        case {"json_schema": {"schema": schema}} | {"schema": schema}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    return None


def tool_schemas(request: Json) -> Json:
    """Each tool's parameters, by its name."""
    schemas = {}
    for tool in request.get("tools") or []:
        match tool:
            case {"function": {"name": str(name)} as function}:
                schemas[name] = function.get("parameters") or {}
    return schemas


def check_request(request: Json) -> None:
    """Raises ValueError if one of its schemas is broken."""
    if not isinstance(request.get("tools") or [], list):
        raise ValueError("its tools are not a list")
    for schema in [response_schema(request) or {}, *tool_schemas(request).values()]:
        check_schema(schema)


def fault(request: Json, sample: Sample) -> str | None:
    """Why this is no valid answer to the request. Prose may be cut off; JSON and calls may not."""
    found = _fault(request, sample)
    return CUT if found and sample.cut else found


def schema_fault(text: str, schema: Any) -> str | None:
    try:
        value = parse_json(text)
    except ValueError:
        return "it is not JSON"
    try:
        error = next(_validator(json.dumps(schema)).iter_errors(value), None)
    except (RecursionError, referencing.exceptions.Unresolvable):
        return "its schema cannot be followed to the end"
    return f"it does not fit the schema ({error.message:.120})" if error else None


def _fault(request: Json, sample: Sample) -> str | None:
    if sample.finish_reason == "content_filter":
        return "a content filter ended it"
    tools = tool_schemas(request)
    for call in sample.calls:
        if call.name not in tools:
            return f"it called {call.name!r:.60}, which is not among the tools"
        if found := schema_fault(call.arguments or "{}", tools[call.name]):
            return found
    called = {call.name for call in sample.calls}
    match request.get("tool_choice"):
        case "required" if not called:
            return "no tool was called"
        case {"function": {"name": str(name)}} if name not in called:
            return f"{name} was not called"
    if called:
        return None
    if not sample.text:
        return "the answer is empty"
    schema = response_schema(request)
    return None if schema is None else schema_fault(sample.text, schema)


@functools.lru_cache(maxsize=1024)  # checking a schema takes far longer than checking an answer
def _validator(text: str) -> jsonschema.protocols.Validator:
    schema = json.loads(text)
    registry: referencing.Registry[Any] = referencing.Registry()  # empty, so that no reference is ever fetched
    try:
        kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        kind.check_schema(schema)
        root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
        for reference in _references(root):
            registry.resolver_with_root(root).lookup(reference)
    except jsonschema.SchemaError as error:
        raise ValueError(f"{error.message:.120}") from None
    except referencing.exceptions.Unresolvable as error:
        raise ValueError(f"its $ref {error.ref!r:.60} points to nothing within it") from None
    except (TypeError, AttributeError, RecursionError):
        raise ValueError("it is not a JSON Schema") from None
    return kind(schema, registry=registry)


def _references(resource: referencing.Resource[Any]) -> Iterator[str]:
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        yield resource.contents["$ref"]
    for part in resource.subresources():
        if not part.id():  # with a base of its own, its references are not the root's
            yield from _references(part)
