"""A request's body as JSON, within limits that are checked before anything is built from it."""

import json

import numpy as np

from unmask.errors import RequestError
from unmask.request import Json

MAX_DEPTH = 100
MAX_VALUES = 2_000_000  # parsed, a value can take twenty times its bytes
MAX_CONTAINERS = 100_000  # objects and arrays, each of which may be validated as a message, a tool or a call
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1


def json_object(raw: bytes) -> Json:
    try:
        text = raw.decode(json.detect_encoding(raw))
        _check_structure(text.encode())
        data = json.loads(text)
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The request is not valid JSON ({error}).") from None
    if not isinstance(data, dict):
        raise RequestError("The request is not a JSON object; send one.")
    return data


def _check_structure(text: bytes) -> None:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(quotes | np.logical_xor.accumulate(quotes))]  # those outside strings
    containers = np.count_nonzero(marks == ord("[")) + np.count_nonzero(marks == ord("{"))
    if containers > MAX_CONTAINERS:
        raise _too_many(f"{MAX_CONTAINERS:,} objects and arrays")
    if containers + np.count_nonzero(marks == ord(",")) > MAX_VALUES:
        raise _too_many(f"{MAX_VALUES:,} values")
    # Valid JSON closes no more than it opens, and a parser stops at the first excess.
    if np.cumsum(_STEPS[marks[: 2 * MAX_VALUES]], dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise RequestError(f"The request's JSON is nested more than {MAX_DEPTH} deep; flatten it.")


def _too_many(limit: str) -> RequestError:
    return RequestError(f"The request holds more than {limit}; shorten it.", code="request_too_large")
