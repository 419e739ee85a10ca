"""Input past each stated limit is refused, by a server whose memory and processor time are capped."""

import json
import random
import sys

import psutil
import pytest

from tests.support.operating import ASK, CHAT, connected, head
from tests.support.servers import UNMASK, serving
from unmask import RequestError
from unmask.server.http import bodies
from unmask.server.http.limits import MAX_BODY_BYTES

SPARE_BYTES, SPARE_SECONDS = 1 << 30, 10
USER = {"role": "user", "content": "a"}
CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.fixture(scope="module")
def server(model_folder):
    with serving(*UNMASK, "--model", str(model_folder), "--backend", "native", "--threads", "1") as started:
        for _ in range(4):
            started.client.post(CHAT, json=ASK | {"structured_outputs": {"regex": "a"}}).raise_for_status()
        if sys.platform == "linux":
            started.process.rlimit(psutil.RLIMIT_DATA, (started.process.memory_info().data + SPARE_BYTES, -1))
        yield started


@pytest.fixture
def http(server):
    if sys.platform == "linux":
        server.process.rlimit(psutil.RLIMIT_CPU, (int(sum(server.process.cpu_times()[:2])) + SPARE_SECONDS, -1))
    yield server.client
    assert server.client.post(CHAT, json=ASK).is_success


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tools(count):
    return {"tools": [{"function": {"name": f"f{n}"}} for n in range(count)], "tool_choice": "none"}


# The parameter, its limit, and a request that has so many.
FIELDS = {
    "messages": ("messages", 16384, lambda n: {"messages": [USER] * n}),
    "tools": ("tools", 256, tools),
    "stops": ("stop", 64, lambda n: {"stop": ["\0"] * n}),
    "a stop's length": ("stop", 256, lambda n: {"stop": "\0" * n}),
    "n": ("n", 16, lambda n: {"n": n}),
    "images": ("messages", 16, lambda n: {"messages": [{"role": "user", "content": [IMAGE] * n}]}),
    "logit_bias": ("logit_bias", 4096, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    "choices": ("structured_outputs", 4096, lambda n: {"structured_outputs": {"choice": list(map(str, range(n)))}}),
    "a schema's size": ("response_format", 512 << 10, lambda n: with_schema({"const": "a" * n})),
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_field_past_its_limit_is_refused_by_name_and_number(name, http):
    param, limit, having = FIELDS[name]
    for count in (limit + 1, (6 if name == "messages" else 20) * limit):  # more messages are too many objects
        response = http.post(CHAT, json=ASK | having(count))
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
        assert any(f"{figure}" in response.text.replace(",", "") for figure in (limit, f"{limit >> 10} kB"))


@pytest.mark.parametrize("name", ["stops", "a stop's length", "n", "choices"])
def test_a_field_at_its_limit_is_served(name, http):
    _, limit, having = FIELDS[name]
    assert http.post(CHAT, json=ASK | having(limit)).is_success


def filled(opening, piece, closing):
    """As large as a body may be."""
    return opening + piece * ((MAX_BODY_BYTES - len(opening) - len(closing)) // len(piece)) + closing


BODIES = {
    "too large": (413, lambda: b" " * (MAX_BODY_BYTES + 1)),
    "too large, in chunks": (413, lambda: (b" " * (1 << 20) for _ in range(33))),
    "brackets": (413, lambda: filled(b"", b"[", b"")),
    "empty lists": (413, lambda: filled(b'{"user":[', b"[],", b"[]]}")),
    "numbers": (413, lambda: filled(b'{"user":[', b"0,", b"0]}")),
    "tool calls": (413, lambda: json.dumps({"messages": [{"role": "assistant", "tool_calls": [CALL] * 256}] * 1500})),
    "closing brackets": (400, lambda: filled(b"", b"]", b"")),
    "escapes without end": (400, lambda: filled(b'"', b'\\"', b"")),
    "one number": (400, lambda: filled(b'{"seed":', b"9", b"}")),
    "one message": (400, lambda: filled(b'{"messages":[{"role":"user","content":"', b"a ", b'"}]}')),
    "deep": (400, lambda: b'{"user":' + b"[" * 90_000 + b"]" * 90_000 + b"}"),
    "deep, in UTF-16": (
        400,
        lambda: json.dumps(ASK | {"a": "\u2200", "b": nested(200)}, ensure_ascii=False).encode("utf-16"),
    ),
    "a deep schema": (400, lambda: json.dumps(ASK | with_schema(nested(90)))),
    "a large field that is ignored": (200, lambda: filled(json.dumps(ASK)[:-1].encode() + b',"a":"', b"[", b'"}')),
    "with a byte-order mark": (200, lambda: json.dumps(ASK, indent=1).replace("\n", "\r\n").encode("utf-8-sig")),
    "in UTF-16": (200, lambda: json.dumps(ASK).encode("utf-16")),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_costs_no_more_than_its_size(name, http):
    status, body = BODIES[name]
    assert http.post(CHAT, content=body(), headers={"connection": "keep-alive"}).status_code == status


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(http):
    with connected(http, head(MAX_BODY_BYTES + 1)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_headers_without_end_are_refused(http):
    with connected(http, b"GET / HTTP/1.1\r\nX: " + b"x" * 20_000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("seed", range(5))
def test_depth_is_counted_as_a_parser_would_whatever_the_strings_hold(seed, monkeypatch):
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices('"\\[]{},é', k=draw.randrange(6)))

    def value(depth):
        if not depth:
            return text()
        inner = [value(depth - 1), *(value(draw.randrange(depth)) for _ in range(draw.randrange(3)))]
        return inner if draw.random() < 0.5 else {f"{n}{text()}": own for n, own in enumerate(inner)}

    monkeypatch.setattr(bodies, "MAX_DEPTH", 5)
    for _ in range(100):
        allowed = {"a": value(4)}
        assert bodies.json_object(json.dumps(allowed).encode()) == allowed
        with pytest.raises(RequestError, match="nested more than 5 deep"):
            bodies.json_object(json.dumps({"a": value(5)}).encode())
