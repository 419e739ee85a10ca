"""Helpers for tests that watch a running server."""

import contextlib
import itertools
import socket
import threading
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from unmask.library.residents import Residents
from unmask.server.app import LocalService
from unmask.server.http.auth import Auth
from unmask.server.http.limits import Limits
from unmask.server.http.listen import Port
from unmask.server.http.middleware import Middleware

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20, "seed": 1, "ignore_eos": True}


@contextlib.contextmanager
def in_process(served, auth=None, max_requests=256, timeout_s=30):
    """A whole server on a thread, so that a test can reach its engine. It serves a runtime, or residents."""
    models = served if isinstance(served, Residents) else Residents(served)
    port, ready, auth = Port("127.0.0.1", 0), threading.Event(), auth or Auth()
    app = auth.with_cors(Middleware(LocalService(models), auth, Limits(max_requests, timeout_s)))
    thread = threading.Thread(target=port.serve, args=(app, timeout_s, 1, ready.set))
    thread.start()
    assert ready.wait(30)
    try:
        with httpx.Client(base_url=port.url, trust_env=False, timeout=60) as http:
            yield http
    finally:
        port.server.should_exit = True
        thread.join()


class Gate:
    """Lets `after` passes by, then holds the engine until it is opened. `jobs` are those submitted."""

    def __init__(self, runtime, after=0):
        opened, passes, run, submit = threading.Event(), itertools.count(), runtime.backend.run, runtime.engine.submit
        self.open, self.jobs = opened.set, []
        runtime.engine.submit = lambda job: self.jobs.append(job) or submit(job)
        runtime.backend.run = lambda segments: (next(passes) < after or opened.wait(60)) and run(segments)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def samples(http, name):
    page = http.get("/metrics").raise_for_status().text
    return [s for family in text_string_to_metric_families(page) for s in family.samples if s.name == name]


def metric(http, name, **labels):
    return sum(sample.value for sample in samples(http, name) if labels.items() <= sample.labels.items())


def connected(http, sent=b"", receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(30)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", http.base_url.port))
    connection.sendall(sent)
    return connection


def head(length):
    return f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k\r\nContent-Length: {length}\r\n\r\n".encode()
