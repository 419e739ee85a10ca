"""The socket, the HTTP server on it, and its timeouts for slow clients."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
import sys
from collections.abc import Callable, Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from unmask.errors import UnmaskError

_SEND_BUFFER_BYTES = 64 << 10


class Port:
    """Bound at once, so that a port in use is reported before a model is downloaded. It accepts only when ready."""

    def __init__(self, host: str, port: int) -> None:
        self._place = f"port {port} of {host}"
        with self._explained():
            # The protocol matters: asyncio turns Nagle's delay off only on sockets that declare TCP.
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
            family, kind, protocol, _, address = min(found)
            self._socket = socket.socket(family, kind, protocol)
            if sys.platform != "win32":  # there, this option lets a second server take the port
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        bound = ipaddress.ip_address(address[0])
        self.exposed = not bound.is_loopback
        bracketed = f"[{host}]" if ":" in host else host
        shown = "localhost" if bound.is_unspecified else bracketed
        self.url = f"http://{shown}:{self._socket.getsockname()[1]}"

    def serve(self, app: ASGIApp, timeout_s: int, drain_s: int, on_ready: Callable[[], None]) -> None:
        """Answers until the process is told to stop. Requests in hand then have `drain_s` to finish."""
        config = uvicorn.Config(
            app,
            http=_TimedProtocol,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=timeout_s,
            timeout_graceful_shutdown=drain_s,
        )
        self.server = uvicorn.Server(config)
        _drop_when_unread(self._socket, timeout_s)
        with self._explained():
            self._socket.listen(config.backlog)
        on_ready()
        self.server.run([self._socket])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                message = f"Another program is already using {self._place}; stop it, or choose another with --port."
            else:
                message = f"Cannot listen on {self._place} ({error}); check --host and --port."
            raise UnmaskError(message) from error


def _drop_when_unread(listener: socket.socket, timeout_s: float) -> None:
    """The system would queue megabytes for a client that has stopped reading: hours of a slow stream.

    Connections inherit these options.
    """
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # it counts from the moment that the client's own buffer is full
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(round(1000 * timeout_s), 2**31 - 1))
    else:  # writing then pauses soon, which starts the protocol's deadline
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)


class _TimedProtocol(H11Protocol):
    """uvicorn waits for ever on a client that dribbles its headers or stops reading. This drops it."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._deadline:
            self._deadline.cancel()

    def on_response_complete(self) -> None:
        self._watch()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def _watch(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self._drop_if_idle)

    def _drop_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()
