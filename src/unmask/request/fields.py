"""What the classes that check a request are built from."""

import json
import re
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from unmask.errors import RequestError

Json = dict[str, Any]
Parsed = TypeVar("Parsed", bound=BaseModel)


_SURROGATE = re.compile("[\ud800-\udfff]")


def _mended(text: Any) -> Any:
    """JavaScript's `slice` leaves half of a surrogate pair, and its client then sends that on every later turn."""
    return _SURROGATE.sub("\ufffd", text) if isinstance(text, str) and not text.isascii() else text


def plain_json(value: Any) -> Any:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        return json.loads(_mended(text)) if _SURROGATE.search(text) else value
    except (TypeError, RecursionError):
        raise ValueError("it is not JSON, or is nested too deeply") from None


def at_most(entries: int) -> BeforeValidator:
    """For an object. `max_length` is checked last, when a fault in every entry has already taken a gigabyte."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"it may have at most {entries} entries")
        return value

    return BeforeValidator(check)


Text = Annotated[str, BeforeValidator(_mended)]
Schema = Annotated[Json, AfterValidator(plain_json)]


class Fields(BaseModel):
    """Null means the default, as clients expect."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


def parse(kind: type[Parsed], data: Any, within: str = "") -> Parsed:
    """Validates `data`, and reports its first fault by the parameter's name. It may be `within` one, as `input.2`."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        if isinstance(cause := fault.get("ctx", {}).get("error"), RequestError):
            raise cause from None
        steps = [*within.split("."), *fault["loc"]] if within else fault["loc"]
        param = str(steps[0]) if steps else None
        if param == "prompt" and len(steps) > 1 and fault["type"] != "value_error":  # it is of neither type
            raise RequestError("prompt must be a text or a list of token ids.", param) from None
        # The steps with brackets are pydantic's names for the sides of a union.
        place = ".".join(str(step)[:100] for step in steps if "[" not in str(step)) or "The request"
        reason = "there is no such setting" if fault["type"] == "extra_forbidden" else fault["msg"]
        reason = reason.removeprefix("Value error, ")
        raise RequestError(f"{place} is invalid: {reason[0].lower()}{reason[1:]}.", param) from None
