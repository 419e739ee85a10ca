"""Whom `run` and `chat` tell the key of our own server."""

import httpx
import pytest

from unmask import UnmaskError
from unmask.cli import app


@pytest.mark.parametrize(
    ("arguments", "sent"),
    [
        ("--url 127.0.0.1:8000", "Bearer ours"),
        ("--url http://localhost:8000/v1", "Bearer ours"),
        ("--url http://llm.example", None),
        ("--url http://localhost.example", None),
        ("--url http://llm.example --api-key theirs", "Bearer theirs"),
    ],
)
def test_the_variable_goes_only_to_this_machine(arguments, sent, monkeypatch):
    seen = []

    def refuse(_, request):
        seen.append(request.headers.get("authorization"))
        return httpx.Response(401)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", refuse)
    monkeypatch.setattr("sys.stdin", None)
    monkeypatch.setenv("UNMASK_API_KEY", "ours")
    with pytest.raises(UnmaskError, match="Give its key with --api-key"):
        app(["run", "Hi", *arguments.split()], standalone_mode=False)
    assert seen == [sent]
