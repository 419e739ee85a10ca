"""The format that a request demands of its answer."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from unmask.request.fields import Fields, Schema, Text

_MAX_SCHEMA_TEXT = 4 << 20  # JSON inside a string escapes the limits on a body's JSON


class NamedSchema(Fields):
    description: Text = ""
    body: Schema = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_class_or_llama_cpps_schema(cls, data: Any) -> Any:
        if isinstance(data, type) and issubclass(data, BaseModel):
            return {"type": "json_schema", "json_schema": {"schema": data.model_json_schema()}}
        match data:
            case {"type": "json_object" | "json_schema", "schema": schema, **rest} if not rest.get("json_schema"):
                return {"type": "json_schema", "json_schema": {"schema": schema}} if schema else data
        return data

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('it needs "json_schema": {"name": ..., "schema": ...}')
        return self


class StructuredOutputs(Fields):
    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Text | None = Field(default=None, max_length=16 << 10)
    choice: list[Text] | None = Field(default=None, min_length=1, max_length=4096, fail_fast=True)
    grammar: Text | None = Field(default=None, max_length=64 << 10)

    @model_validator(mode="before")
    @classmethod
    def _names_a_format(cls, data: Any) -> Any:
        """Unknown fields are ignored, so a misspelt format would leave the answer free."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if isinstance(data, dict) and data.keys().isdisjoint(known) and any(data.values()):
            raise ValueError(f"it needs one of {', '.join(known)}")
        return data

    @field_validator("json_schema", mode="before")
    @classmethod
    def _decoded(cls, schema: Any) -> Any:
        if isinstance(schema, str) and len(schema) > _MAX_SCHEMA_TEXT:
            raise ValueError("it is far larger than a schema may be")
        try:
            return json.loads(schema) if isinstance(schema, str) else schema
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
