"""What a request may ask for. The Python API and the HTTP routes share these checks."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from unmask.errors import RequestError

Decoding = Literal["auto", "diffusion", "verified", "plain"]
Parsed = TypeVar("Parsed", bound=BaseModel)


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair, which is not text") from None
    return text


Text = Annotated[str, AfterValidator(_encodable)]


class Fields(BaseModel):
    """Null means the default, as clients expect."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class Settings(Fields):
    model_config = ConfigDict(extra="forbid")

    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=0.75, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    seed: int | None = None
    stop: list[Annotated[Text, Field(max_length=256)]] = Field(default=[], max_length=64)
    ignore_eos: bool = False
    decoding: Decoding = "auto"
    cache_prompt: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Text = ""

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError('this model takes only parts like {"type": "text", "text": "..."}')
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("a message needs content")
        return self

    def for_template(self) -> dict[str, str]:
        return {"role": "system" if self.role == "developer" else self.role, "content": self.content}


class Conversation(Fields):
    messages: list[Message] = Field(min_length=1, max_length=16384, fail_fast=True)


class Prompt(Fields):
    prompt: Text | Annotated[list[Annotated[int, Field(strict=True)]], Field(fail_fast=True)]

    @field_validator("prompt", mode="before")
    @classmethod
    def _batch_of_one(cls, prompt: Any) -> Any:
        match prompt:
            case [str() | list() as only]:
                return only
        return prompt


def parse(kind: type[Parsed], data: Any) -> Parsed:
    """Validates `data`, and reports its first fault by the parameter's name."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        param = str(fault["loc"][0]) if fault["loc"] else None
        if param == "prompt" and fault["type"] != "missing":
            raise RequestError("prompt must be one text or one list of token ids; correct it.", param) from None
        place = ".".join(map(str, fault["loc"])) or "The request"
        reason = "there is no such setting" if fault["type"] == "extra_forbidden" else fault["msg"]
        reason = reason.removeprefix("Value error, ")
        raise RequestError(f"{place} is invalid: {reason[0].lower()}{reason[1:]}; correct it.", param) from None
