"""The responses that a later request may build on. They are held in memory, and each belongs to one API key."""

import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from unmask.errors import RequestError
from unmask.request import Json
from unmask.server.protocols.responses.ids import referred_to, response_of

MAX_STORED_BYTES = 64 << 20


class _Stored(NamedTuple):
    """As JSON, whose size is known."""

    items: str  # all that led up to the response, so that it outlives those before it
    response: str

    @property
    def size(self) -> int:
        return len(self.items) + len(self.response)


class ResponseStore:
    """Past its size, it forgets those that were used least recently."""

    def __init__(self) -> None:
        self._stored: OrderedDict[tuple[str, str], _Stored] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def put(self, client: str, items: Sequence[Json], response: Json) -> None:
        stored = _Stored(json.dumps(items), json.dumps(response))
        with self._lock:
            self._stored[client, response["id"]] = stored
            self._size += stored.size
            while self._size > MAX_STORED_BYTES:
                self._size -= self._stored.popitem(last=False)[1].size

    def get(self, client: str, name: str) -> str:
        return self._find(client, name).response

    def delete(self, client: str, name: str) -> None:
        with self._lock:
            if (client, name) not in self._stored:
                raise _unknown(name)
            self._size -= self._stored.pop((client, name)).size

    def conversation(self, client: str, previous: str | None, given: Sequence[Json]) -> list[Json]:
        """The items up to the end of the `previous` response, and then the `given` ones, with references looked up."""

        @functools.cache
        def output_of(name: str) -> dict[str, Json]:
            return {item["id"]: item for item in json.loads(self._find(client, name, "input").response)["output"]}

        def looked_up(item: Json) -> Json:
            if (name := referred_to(item)) is None:
                return item
            if name not in (output := output_of(response_of(name))):
                raise _unknown(name, "input")
            return output[name]

        earlier = []
        if previous is not None:
            stored = self._find(client, previous, "previous_response_id")
            earlier = [*json.loads(stored.items), *json.loads(stored.response)["output"]]
        return [*earlier, *map(looked_up, given)]

    def _find(self, client: str, name: str, param: str | None = None) -> _Stored:
        with self._lock:
            if (client, name) not in self._stored:
                raise _unknown(name, param)
            self._stored.move_to_end((client, name))
            return self._stored[client, name]


def _unknown(name: str, param: str | None = None) -> RequestError:
    """Another key's response looks just like one that never was."""
    message = f"{name!r:.100} is not stored, or no longer; send the whole conversation as input."
    return RequestError(
        message, param, "previous_response_not_found" if param == "previous_response_id" else "not_found"
    )
