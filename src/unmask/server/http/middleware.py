"""What every request passes through, whether one engine answers it or one of many replicas."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Protocol

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from unmask.errors import UnavailableError
from unmask.request import Json
from unmask.server.http import errors, metrics
from unmask.server.http.auth import CLIENT, Auth
from unmask.server.http.limits import Limits
from unmask.server.http.preparation import returning_memory
from unmask.server.http.request_log import HUNG_UP, LogEntry, report_of
from unmask.server.playground import is_playground
from unmask.server.protocols.wire import EVENTS, JSON_LINES, event, line

_POLLED = ("/health", "/metrics")
_STREAMS = {EVENTS.media_type: event, JSON_LINES: line}  # how each kind of stream carries an error


class Service(Protocol):
    """The routes, and the engines behind them."""

    model: str  # the default
    description: list[str]  # for the operator, at start-up

    async def answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """As an ASGI application, but that the body has been read: `receive` only waits for a hang-up."""

    async def loads(self) -> metrics.Loads: ...


class Middleware:
    def __init__(self, service: Service, auth: Auth, limits: Limits) -> None:
        self._service = service
        self._auth = auth
        self._limits = limits
        self._metrics = metrics.Metrics(service.model)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = _Connection(scope, receive, send)
        try:
            await self._answer(Request(scope, connection.receive), connection.send)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # the time to drain is up, and nothing waits for this task
            await connection.fail(UnavailableError("The server stopped before it finished; send the request again."))
        except Exception as error:
            await connection.fail(error)
        entry = connection.entry
        report = report_of(scope)
        entry.status = report.failure or (HUNG_UP if connection.hung_up else entry.status)
        if entry.status != 200 or scope["path"] not in _POLLED:
            entry.log(scope)
            self._metrics.count(entry.status, time.perf_counter() - entry.began, report.model, report.answers)

    async def _answer(self, request: Request, send: Send) -> None:
        scope = request.scope
        path = scope["path"]
        guarded = path != "/health" and not is_playground(path)
        if guarded:
            self._auth.check_host_and_origin(request.headers)
        scope[CLIENT] = self._auth.identify(request.headers) if guarded else ""
        if (request.method, path) == ("GET", "/metrics"):
            page = Response(self._metrics.render(await self._service.loads()), media_type=metrics.MEDIA_TYPE)
            await page(scope, request.receive, send)
            return
        # Only what has a body takes a place, so a full server still shows its health, its models and its page.
        takes_place = guarded and request.method in ("POST", "DELETE")
        async with self._limits.body(request) if takes_place else contextlib.nullcontext(b"") as body:
            with returning_memory(len(body)):
                await self._service.answer(scope, body, request.receive, send)


class _Connection:
    """The way to one client. It notes what passes, and so knows how a failure can still be told."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self.entry = LogEntry()
        self.hung_up = False
        self._streamed: Callable[[Json], str] | None = None
        self._complete = False

    async def receive(self) -> Message:
        message = await self._receive()
        self.hung_up |= message["type"] == "http.disconnect" and not self._complete
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            self.entry.id = headers.setdefault("x-request-id", self.entry.id)
            self.entry.status = message["status"]
            self._streamed = _STREAMS.get(headers.get("content-type", "").partition(";")[0])
            if self._streamed:
                headers["x-accel-buffering"] = "no"  # or nginx holds the stream back
        else:
            self._complete = not message.get("more_body")
        await self._send(message)

    async def fail(self, error: Exception) -> None:
        if self._complete:
            return
        if not self.entry.status:
            response = await errors.respond(Request(self._scope), error)
            await response(self._scope, self.receive, self.send)
            return
        # A body that is not a stream is left unfinished, so that no client takes it for an answer.
        report_of(self._scope).failure, body = errors.describe(error, self._scope["path"])
        if self._streamed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):  # the client may not be reading
                    await self.send({"type": "http.response.body", "body": self._streamed(body).encode()})
