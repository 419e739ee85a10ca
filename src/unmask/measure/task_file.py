"""A user's own tasks, as `eval` and `bench --prompts` read them. Every fault is named with its line."""

import contextlib
import difflib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

import regex
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator, model_validator

from unmask.measure import validity
from unmask.measure.records import FileRow, parse_json, read_rows
from unmask.measure.sse import Json

DEFAULT_MAX_TOKENS = 1024
CHECKS = "expected, contains, regex, schema, expected_call or a response_format with a schema"

_ALWAYS_JSON = ("messages", "tools", "response_format", "schema")
_JSON_IF_BRACKETED = ("contains", "expected_call", "tool_choice")
_SENT_AS_GIVEN = {"tools", "tool_choice", "response_format", "temperature"}


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Text = Annotated[str, Field(pattern=r"\S")]


class ExpectedCall(BaseModel, extra="forbid"):
    name: str
    arguments: Json = {}  # those that are not listed may have any value

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return parse_json(value) if isinstance(value, str) else value  # as a logged call holds them


class UserTask(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    id: str | None = None
    note: Any = None
    system: str | None = None
    prompt: Text | None = None
    messages: list[Json] = []
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    expected: Text | None = None
    contains: Annotated[list[Text], BeforeValidator(_as_list)] = []
    pattern: Text | None = Field(default=None, alias="regex")
    answer_schema: Json | None = Field(default=None, alias="schema")
    expected_call: Annotated[list[ExpectedCall], BeforeValidator(_as_list)] | None = None

    def request(self) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        turns = self.messages or [{"role": "user", "content": self.prompt}]
        fields = self.model_dump(include=_SENT_AS_GIVEN)
        given = {name: value for name, value in fields.items() if value not in (None, [])}
        return {"messages": system + turns, **given, "max_tokens": self.max_tokens or DEFAULT_MAX_TOKENS}

    @property
    def has_check(self) -> bool:
        schema = validity.response_schema({"response_format": self.response_format})
        has_call = self.expected_call is not None
        return bool(self.expected or self.contains or self.pattern or self.answer_schema or schema or has_call)

    @field_validator("expected", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        """As a CSV would hold it, so that both are judged alike."""
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if bool(self.prompt) == bool(self.messages):
            raise ValueError("has both prompt and messages; keep one" if self.prompt else "has no prompt or messages")
        if not all(isinstance(message.get("role"), str) for message in self.messages):
            raise ValueError("has a message without a role")
        request = self.request()
        tools = validity.tool_schemas(request)
        if len(tools) < len(self.tools or []):
            raise ValueError(
                'has a tool that is repeated, or is not like {"type": "function", "function": {"name": ...}}'
            )
        for call in self.expected_call or []:
            if call.name not in tools:
                raise ValueError(f"expects a call of {call.name!r:.60}, which is not among its tools")
        try:
            regex.compile(self.pattern or "")
        except (regex.error, RecursionError, OverflowError) as error:
            raise ValueError(f"has a broken regex ({error})") from None
        try:
            validity.check_request(request)
            validity.check_schema(self.answer_schema or {})
        except ValueError as error:
            raise ValueError(f"has a broken schema ({error})") from None
        return self


_COLUMNS = [field.alias or name for name, field in UserTask.model_fields.items()]


def read_tasks(path: Path, scored: bool) -> list[UserTask]:
    """Tasks that are `scored` need a check. Others may also be plain text, a prompt a line."""
    tasks = []
    for row in read_rows(path, ("prompt", "messages"), text_column=None if scored else "prompt"):
        tasks.append(_task(row))
        if scored and not tasks[-1].has_check:
            raise row.error(f"has no check; give it {CHECKS}")
    return tasks


def _task(row: FileRow) -> UserTask:
    for name in row.fields:
        if name not in _COLUMNS:
            close = difflib.get_close_matches(name[:60], _COLUMNS, n=1)
            remedy = f"did you mean {close[0]}? The columns are" if close else "the columns are"
            raise row.error(f"has the unknown column {name!r:.60}; {remedy} {', '.join(_COLUMNS)}")
    given = {name: value for name, value in row.fields.items() if value != ""}
    if row.separator:
        given = {name: _from_cell(row, name, cell) for name, cell in given.items()}
    try:
        return UserTask.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise row.error(fault["msg"].removeprefix("Value error, ")) from None
        raise row.error(f"has an invalid {'.'.join(map(str, fault['loc'])):.60} ({fault['msg']})") from None


def _from_cell(row: FileRow, name: str, cell: str) -> Any:
    if name == "expected" and row.separator == ";" and re.fullmatch(r"-?\d[\d.]*,\d+", cell):
        raise row.error(f"expects {cell!r:.40}, whose comma may be a decimal mark; write a point, or use regex")
    if name == "max_tokens":
        with contextlib.suppress(ValueError):
            return float(cell)  # a spreadsheet may write 2E+03
    if name in _ALWAYS_JSON or (name in _JSON_IF_BRACKETED and re.match(r'\[\s*["{\]]|\{\s*"', cell)):
        try:
            return parse_json(cell)
        except ValueError as error:
            raise row.error(f"has a {name} cell that is not valid JSON ({error})") from None
    return cell
