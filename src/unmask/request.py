"""What a request may ask for. The Python API and the HTTP routes share these checks."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from unmask.decoding.choose import Decoding, Effort
from unmask.errors import RequestError

Json = dict[str, Any]
Parsed = TypeVar("Parsed", bound=BaseModel)

MAX_IMAGES = 16
_MAX_SCHEMA_TEXT = 4 << 20  # JSON inside a string escapes the limits on a body's JSON
_OTHER_EFFORTS = {"none": "instant", "minimal": "low", "xhigh": "high", "max": "high"}


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair, which is not text") from None
    return text


def _plain_json(value: Json) -> Json:
    try:
        _encodable(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, RecursionError):
        raise ValueError("it is not JSON, or is nested too deeply") from None
    return value


def _text_of(content: Any) -> Any:
    """Joins a list of text parts."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
        raise ValueError('each part must be like {"type": "text", "text": "..."}')
    return "".join(part["text"] for part in content)


def at_most(entries: int) -> BeforeValidator:
    """For an object. `max_length` is checked last, when a fault in every entry has already taken a gigabyte."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"it may have at most {entries} entries")
        return value

    return BeforeValidator(check)


Text = Annotated[str, AfterValidator(_encodable)]
Schema = Annotated[Json, AfterValidator(_plain_json)]


class Fields(BaseModel):
    """Null means the default, as clients expect."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: Text = ""
    parameters: Schema = {"type": "object", "properties": {}}


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    function: Function


class NamedSchema(Fields):
    description: Text = ""
    body: Schema = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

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


class Settings(Fields):
    model_config = ConfigDict(extra="forbid")

    max_tokens: int | None = Field(default=None, ge=1)
    n: int = Field(default=1, ge=1, le=16)
    stop: list[Annotated[Text, Field(max_length=256)]] = Field(default=[], max_length=64, fail_fast=True)
    ignore_eos: bool = False

    temperature: float = Field(default=0.75, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], at_most(4096)] = {}

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    tools: list[Tool] = Field(default=[], max_length=256, fail_fast=True)
    tool_choice: Literal["auto", "required", "none"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning_summary: bool = False

    decoding: Decoding = "auto"
    diffusion: Json | None = None
    prediction: Text = ""
    cache_prompt: bool = True

    diffusing: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    echo: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_older_names(cls, data: Any) -> Any:
        """vLLM's `guided_json` and its kin are `structured_outputs`."""
        older = {f"guided_{name}": name for name in ("json", "regex", "choice", "grammar")}
        if not isinstance(data, dict) or not any(key in data for key in older):
            return data
        moved = {name: data[key] for key, name in older.items() if data.get(key) is not None}
        rest = {key: value for key, value in data.items() if key not in older}
        if moved and rest.get("structured_outputs"):
            raise ValueError(f"guided_{next(iter(moved))} and structured_outputs mean the same, and both are given")
        return rest | {"structured_outputs": moved} if moved else rest

    @model_validator(mode="after")
    def _alternatives_imply_logprobs(self) -> Self:
        self.logprobs = self.logprobs or self.top_logprobs > 0
        return self

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("response_format")
    @classmethod
    def _text_is_no_format(cls, form: ResponseFormat | None) -> ResponseFormat | None:
        return None if form and form.type == "text" else form

    @field_validator("reasoning_effort", mode="before")
    @classmethod
    def _known_effort(cls, effort: Any) -> Any:
        return _OTHER_EFFORTS.get(effort, effort) if isinstance(effort, str) else effort

    @field_validator("prediction", mode="before")
    @classmethod
    def _predicted_text(cls, prediction: Any) -> Any:
        return _text_of(prediction.get("content")) if isinstance(prediction, dict) else prediction


class CalledFunction(Fields):
    name: Text
    arguments: Text | Schema = "{}"


class EarlierCall(Fields):
    id: Text = ""
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Text = ""
    images: list[tuple[int, str]] = []  # from `image_url` parts: each one's offset in `content`, and its URL
    tool_calls: list[EarlierCall] = Field(default=[], max_length=256, fail_fast=True)
    tool_call_id: Text = ""
    name: Text = ""

    @model_validator(mode="before")
    @classmethod
    def _joined(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if not isinstance(parts := data.get("content"), list):
            return data | {"images": []}
        texts: list[str] = []
        images, length = [], 0
        for part in parts:
            match part:
                case {"type": "text", "text": str(text)}:
                    texts.append("\n" * bool(texts) + text)
                    length += len(texts[-1])
                case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                    images.append((length, url))
                case _:
                    raise ValueError("each part of its content must be a text or an image_url")
        return data | {"content": "".join(texts), "images": images}

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("a message needs content")
        return self


class Conversation(Fields):
    messages: list[Message] = Field(min_length=1, max_length=16384, fail_fast=True)

    @field_validator("messages")
    @classmethod
    def _few_images(cls, messages: list[Message]) -> list[Message]:
        if sum(len(message.images) for message in messages) > MAX_IMAGES:
            raise ValueError(f"there may be at most {MAX_IMAGES} images")
        return messages


TextOrTokens = Text | Annotated[list[Annotated[int, Field(strict=True)]], Field(fail_fast=True)]


class Prompt(Fields):
    prompt: TextOrTokens
    suffix: Text | None = None


def parse(kind: type[Parsed], data: Any) -> Parsed:
    """Validates `data`, and reports its first fault by the parameter's name."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        param = str(fault["loc"][0]) if fault["loc"] else None
        if param == "prompt" and len(fault["loc"]) > 1 and fault["type"] != "value_error":  # it is of neither type
            raise RequestError("prompt must be a text or a list of token ids; correct it.", param) from None
        # The steps with brackets are pydantic's names for the sides of a union.
        place = ".".join(str(step)[:100] for step in fault["loc"] if "[" not in str(step)) or "The request"
        reason = "there is no such setting" if fault["type"] == "extra_forbidden" else fault["msg"]
        reason = reason.removeprefix("Value error, ")
        raise RequestError(f"{place} is invalid: {reason[0].lower()}{reason[1:]}; correct it.", param) from None
