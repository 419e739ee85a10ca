"""What the schemas of one request may cost."""

import contextlib
import json
import time
from collections.abc import Iterator

from unmask.cancellation import check_cancelled
from unmask.errors import RequestError
from unmask.request import Json

MAX_SCHEMA_CHARACTERS = 512 << 10
MAX_PROPERTIES = 5000
MAX_NESTING = 48
MAX_SECONDS = 1.0


class SchemaError(Exception):
    """Its text completes the sentence "The schema ..."."""


@contextlib.contextmanager
def blaming(subject: str, param: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise RequestError(f"{subject} {error}.", param) from None
    except RecursionError:
        raise RequestError(f"{subject} is nested too deeply.", param) from None


class SchemaBudget:
    """Time is that of this thread on a processor, so a busy machine refuses nothing more than an idle one."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._characters = 0
        self._properties = 0

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.thread_time())

    def check_time(self) -> None:
        check_cancelled()
        if not self.seconds_left:
            raise SchemaError(f"takes more than the limit of {MAX_SECONDS:g} s to work through")

    def count_text(self, schema: Json) -> None:
        self._characters += len(json.dumps(schema, ensure_ascii=False))
        if self._characters > MAX_SCHEMA_CHARACTERS:
            raise SchemaError(f"passes the limit of {MAX_SCHEMA_CHARACTERS >> 10} kB of schemas in a request")

    def count_properties(self, count: int) -> None:
        self._properties += count
        if self._properties > MAX_PROPERTIES:
            raise SchemaError(f"passes the limit of {MAX_PROPERTIES:,} properties in a request")
