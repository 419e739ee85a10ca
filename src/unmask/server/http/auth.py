"""Who may ask: the API key, and the checks that keep a foreign web page from driving the server."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from unmask.errors import RequestError, UnmaskError

_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s]+")
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")


class Auth:
    def __init__(
        self, key: str | None = None, hosts: Sequence[str] = (), origins: Sequence[str] = (), exposed: bool = False
    ) -> None:
        """`exposed` says that other machines can reach the server."""
        if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
            raise UnmaskError("The API key is empty or has spaces or non-ASCII characters; choose another.")
        self._key = None if key is None else _digest(key)
        self._hosts = {"*" if host == "*" else _name(host) for host in _listed(hosts)}
        if None in self._hosts:
            raise UnmaskError("--allow-host takes a name such as llm.example.com; leave out any scheme or path.")
        if exposed and key:  # it goes by names that we cannot know, and a foreign page lacks the key
            self._hosts.add("*")
        self._origins = [origin.removesuffix("/") for origin in _listed(origins)]
        if not all(map(_ORIGIN.fullmatch, self._origins)):
            raise UnmaskError("--allow-origin takes an origin such as https://app.example.com; give just that.")

    def check_place(self, headers: Headers) -> None:
        """A page can have its own name resolve to this machine, so it takes both Host and Origin to tell."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if host and not {"*", _name(host)} & self._hosts and not _is_private(_name(host)):
            message = f"This server is not known as {host!r:.100}; start it with --allow-host and that name."
            raise RequestError(message, code="forbidden")
        if origin is not None and origin.partition("://")[2] != host and not {"*", origin} & {*self._origins}:
            message = f"Pages at {origin!r:.100} may not use this server; start it with --allow-origin and that origin."
            raise RequestError(message, code="forbidden")

    def check_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and hmac.compare_digest(_digest(given.strip()), self._key)):
            message = "The API key is missing or wrong; send the server's as 'Authorization: Bearer KEY'."
            raise RequestError(message, code="invalid_api_key")

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        if not self._origins:
            return app
        shown = ["retry-after", "x-request-id"]
        return CORSMiddleware(app, self._origins, ["*"], ["*"], allow_private_network=True, expose_headers=shown)


def _digest(key: str) -> bytes:
    """Digests are of one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()


def _listed(values: Sequence[str]) -> list[str]:
    return [part for value in values for part in value.lower().replace(",", " ").split()]


def _name(host: str) -> str | None:
    return (found["six"] or found["name"]) if len(host) < 300 and (found := _HOST.fullmatch(host)) else None


def _is_private(name: str | None) -> bool:
    """Whether this is an address, or a name that nobody can register in the public DNS."""
    if name is None:
        return False
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES)
    return True
