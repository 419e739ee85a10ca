"""Starts a server as a user would, and times requests to it."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx
import psutil

UNMASK = (sys.executable, "-m", "unmask", "serve")


@dataclass(frozen=True)
class Timed:
    seconds: float  # of the whole request, as its client saw it
    body: dict[str, Any]

    @property
    def tokens(self) -> int:
        return self.body["usage"]["completion_tokens"]

    @property
    def text(self) -> str:
        message = self.body["choices"][0]["message"]
        return (message.get("reasoning_content") or "") + (message["content"] or "")


@dataclass(frozen=True)
class Server:
    client: httpx.Client
    process: psutil.Process
    ready_s: float

    def post(self, route: str, **body: Any) -> Timed:
        """Unless `body` says otherwise: greedy, and with no help from the prefix cache."""
        began = time.perf_counter()
        response = self.client.post(route, json={"temperature": 0, "cache_prompt": False, **body})
        return Timed(time.perf_counter() - began, response.raise_for_status().json())


Contenders = Mapping[str, tuple[Server, dict[str, Any]]]  # each one's server and extra request fields


@contextlib.contextmanager
def serving(*command: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # A new connection each time: an idle one may be closed by the server just as it is used again.
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", timeout=600, headers={"connection": "close"}, trust_env=False
    )
    began = time.perf_counter()
    with (
        client,
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} ended before it was ready:\n{log.read().decode()}")
                time.sleep(0.02)
            yield Server(client, psutil.Process(process.pid), time.perf_counter() - began)
        finally:
            process.terminate()


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
