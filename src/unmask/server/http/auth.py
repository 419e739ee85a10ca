"""Who may ask: the API keys, and the checks that keep a foreign web page from driving the server."""

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from unmask.errors import RequestError, UnmaskError

CLIENT = "unmask.client"  # in a request's scope
KEY_HEADERS = ("authorization", "x-api-key")

_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_MAX_HOST_CHARACTERS = 300
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s]+")
_KEY = re.compile(r"[!-~]+")
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")


def new_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


def client_of(scope: Scope) -> str:
    """Stands for the key that made a request, and does not reveal it. Empty on a server without keys."""
    return scope.get(CLIENT, "")


class Auth:
    def __init__(
        self, keys: Sequence[str] = (), hosts: Sequence[str] = (), origins: Sequence[str] = (), exposed: bool = False
    ) -> None:
        """`exposed` says that other machines can reach the server."""
        if not all(_KEY.fullmatch(key.strip()) for key in keys):
            raise UnmaskError("An API key is empty or has spaces or non-ASCII characters; choose another.")
        self._clients = {_digest(key) for key in keys}

        self._hosts = {"*" if host == "*" else _name(host) for host in _listed(hosts)}
        if None in self._hosts:
            raise UnmaskError("--allow-host takes a name such as llm.example.com; leave out any scheme or path.")
        if exposed and keys:  # it goes by names that we cannot know, and a foreign page lacks the key
            self._hosts.add("*")

        self._origins = [origin.removesuffix("/") for origin in _listed(origins)]
        if not all(map(_ORIGIN.fullmatch, self._origins)):
            raise UnmaskError("--allow-origin takes an origin such as https://app.example.com; give just that.")

    def check_host_and_origin(self, headers: Headers) -> None:
        """A page can have its own name resolve to this machine, so it takes both to tell."""
        host = headers.get("host", "").lower()
        name = _name(host)
        if host and self._hosts.isdisjoint(("*", name)) and not _is_private(name):
            message = f"This server is not known as {host!r:.100}; start it with --allow-host and that name."
            raise RequestError(message, code="forbidden")

        origin = headers.get("origin")
        is_foreign = origin is not None and origin.partition("://")[2] != host
        if is_foreign and {"*", origin}.isdisjoint(self._origins):
            message = f"Pages at {origin!r:.100} may not use this server; start it with --allow-origin and that origin."
            raise RequestError(message, code="forbidden")

    def identify(self, headers: Headers) -> str:
        """The client whose key the request carries, in OpenAI's header or in Anthropic's."""
        if not self._clients:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        for key in (bearer, headers.get("x-api-key", "")):
            if _digest(key) in self._clients:
                return _digest(key)
        message = "The API key is missing or wrong; send the server's as 'Authorization: Bearer KEY'."
        raise RequestError(message, code="invalid_api_key")

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        if not self._origins:
            return app
        shown = ["retry-after", "x-request-id"]
        return CORSMiddleware(app, self._origins, ["*"], ["*"], allow_private_network=True, expose_headers=shown)


def _digest(key: str) -> str:
    """Only digests are compared, so the time that a comparison takes says nothing about a key."""
    return hashlib.sha256(f"unmask:{key.strip()}".encode()).hexdigest()


def _listed(values: Sequence[str]) -> list[str]:
    return [part for value in values for part in value.lower().replace(",", " ").split()]


def _name(host: str) -> str | None:
    if len(host) >= _MAX_HOST_CHARACTERS:
        return None
    found = _HOST.fullmatch(host)
    return (found["six"] or found["name"]) if found else None


def _is_private(name: str | None) -> bool:
    """Whether this is an address, or a name that nobody can register in the public DNS."""
    if name is None:
        return False
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES)
    return True
