"""The socket and the HTTP server on it."""

import contextlib
import errno
import socket
import sys
from collections.abc import Callable, Iterator

import uvicorn

from unmask.errors import UnmaskError
from unmask.runtime import Runtime
from unmask.server.app import create_app

_GRACE_S = 5  # for running requests, once the server is told to stop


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
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    def serve(self, runtime: Runtime, on_ready: Callable[[], None]) -> None:
        """Answers requests until the process is told to stop."""
        config = uvicorn.Config(create_app(runtime), log_level="warning", timeout_graceful_shutdown=_GRACE_S, ws="none")
        with self._explained():
            self._socket.listen(config.backlog)
        on_ready()
        uvicorn.Server(config).run([self._socket])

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
