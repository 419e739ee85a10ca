"""What ties a request to a replica: a prefix that it may have cached, or a response that it has stored."""

import hashlib
import json
from typing import Any, NamedTuple

from unmask.errors import RequestError
from unmask.request import Json
from unmask.server.http.bodies import json_object
from unmask.server.protocols.responses.ids import home_of, referred_to

_PREFIX_CHARACTERS = 256


class Affinity(NamedTuple):
    prefix: str  # a digest of how the request begins. For a conversation it stays the same from turn to turn
    home: str  # of the stored response that it needs


def affinity_of(path: str, body: bytes) -> Affinity:
    try:
        data = json_object(body)
    except RequestError:  # there is none, or a replica will say what is wrong
        return Affinity("", home_of(path.removeprefix("/v1/responses/")))
    opening = _opening(data)
    prefix = hashlib.sha256(json.dumps(opening)[:_PREFIX_CHARACTERS].encode()).hexdigest() if opening else ""
    references = (referred_to(item) for item in _objects(data.get("input")))
    return Affinity(prefix, home_of(str(data.get("previous_response_id") or next(filter(None, references), ""))))


def _opening(data: Json) -> Any:
    """Up to the first thing that the user said."""
    turns = data.get("messages") or data.get("input")
    if not isinstance(turns, list):
        return turns or data.get("prompt") or data.get("state")
    return turns[: next((at for at, turn in enumerate(_objects(turns)) if turn.get("role") == "user"), 0) + 1]


def _objects(listed: Any) -> list[Json]:
    return [own for own in listed if isinstance(own, dict)] if isinstance(listed, list) else []
