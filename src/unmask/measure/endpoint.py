"""What is measured: the endpoints that a command line describes."""

import ipaddress
import json
import math
import os
from collections.abc import Sequence
from itertools import count

import httpx
from pydantic import BaseModel, Field, field_serializer

from unmask.errors import UnmaskError
from unmask.measure.redaction import redacted, secrets_in
from unmask.measure.sse import Json

KEY_VARIABLE = "UNMASK_API_KEY"


class Endpoint(BaseModel):
    """As it stands in a result file, which never holds a secret."""

    name: str = ""
    url: str
    model: str | None = None
    served_model: str | None = None  # as its replies name it
    system_fingerprint: str | None = None  # of its last reply
    extra: Json = {}
    hardware: str | None = None
    price: tuple[float, float] | None = None  # of a million tokens in, and of a million out
    local: bool = False  # started by the command
    source: str | None = None  # the folder or hub name that it was then given; two may be served under one name
    failure: str | None = None  # why it was given up
    key: str = Field(default="", exclude=True, repr=False)
    key_withheld: bool = Field(default=False, exclude=True)  # our server's key is set, but this is another machine
    is_settled: bool = Field(default=False, exclude=True)  # its model has been asked for, which happens once
    budget_field: str = "max_tokens"  # or max_completion_tokens, once it has asked for that

    @field_serializer("extra")
    def _without_secrets(self, extra: Json) -> Json:
        return redacted(extra)

    @property
    def secrets(self) -> list[str]:
        return [secret for secret in [self.key, *secrets_in(self.extra)] if secret]

    @property
    def place(self) -> str | bool:
        """Where it is from one run to the next. A local server's port changes."""
        return self.source or self.local or self.url

    @property
    def host(self) -> str:
        return httpx.URL(self.url).netloc.decode()

    @property
    def on_this_machine(self) -> bool:
        host = httpx.URL(self.url).host
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def describe(**options: Sequence[str]) -> list[Endpoint]:
    """Each option is given once for all endpoints, or once for each. Without `url`, they are yet to be started."""
    total = max(1, *map(len, options.values()))
    for option, values in options.items():
        if len(values) not in (0, 1, total):
            flag = f"--{option.replace('_', '-')}"
            raise UnmaskError(f"{flag} is given {len(values)} times for {total} endpoints; give it once, or for each.")
    given = [{option: values[n % len(values)] for option, values in options.items() if values} for n in range(total)]
    endpoints = [_endpoint(own) for own in given]
    if len(options.get("key_env", ())) < total and len({endpoint.host for endpoint in endpoints if endpoint.key}) > 1:
        raise UnmaskError(
            "One key would be sent to several hosts; give --key-env for each, 'none' where it needs none."
        )
    return endpoints


def name_apart(endpoints: Sequence[Endpoint]) -> None:
    """Names each by its model, and by whatever else tells it from another of that model."""
    taken = set()
    for endpoint in endpoints:
        name = endpoint.name or _default_name(endpoint, endpoints)
        numbered = (name if number == 1 else f"{name} #{number}" for number in count(1))
        endpoint.name = next(free for free in numbered if free not in taken)
        taken.add(endpoint.name)


def _default_name(endpoint: Endpoint, endpoints: Sequence[Endpoint]) -> str:
    twins = [other for other in endpoints if other.model == endpoint.model]
    marks = [
        f"{field}={value if isinstance(value, str) else json.dumps(value)}"
        for field, value in redacted(endpoint.extra).items()
        if any(redacted(twin.extra).get(field) != value for twin in twins)
    ]
    if endpoint.model and any(twin.host != endpoint.host for twin in twins):
        marks.append(endpoint.host)
    name = endpoint.model or endpoint.host
    return f"{name} ({', '.join(marks)})" if marks else name


def _endpoint(options: dict[str, str]) -> Endpoint:
    local = "url" not in options
    model = options.get("model") or None
    endpoint = Endpoint(
        name=options.get("name", ""),
        url="" if local else _base_url(options["url"]),
        local=local,
        source=model if local else None,
        model=None if local else model,  # a server that we start knows its model's name
        extra=_extra(options.get("extra", "{}")),
        hardware=options.get("hardware") or None,
        price=_price(options["price"]) if options.get("price") else None,
    )
    if options.get("key_env") or local or endpoint.on_this_machine:
        endpoint.key = _key(options.get("key_env"))
    else:
        endpoint.key_withheld = bool(os.environ.get(KEY_VARIABLE))
    return endpoint


def _base_url(text: str) -> str:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise UnmaskError("--url is not a web address; write it like http://127.0.0.1:8000/v1.")
    if url.userinfo or url.query:
        raise UnmaskError("--url holds a password or a query, which would be written down; use --key-env.")
    path = url.path.rstrip("/").removesuffix("/chat/completions")
    return str(url.copy_with(path=path or "/v1", fragment=None))


def _extra(text: str) -> Json:
    try:
        fields = json.loads(text)
        json.dumps(redacted(fields), allow_nan=False, ensure_ascii=False).encode()
        json.dumps(fields, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise UnmaskError("""--extra is not a JSON object; write it like '{"reasoning_effort": "low"}'.""")
    return fields


def _price(text: str) -> tuple[float, float]:
    try:
        price_in, price_out = (float(part.strip().removeprefix("$")) for part in text.split(","))
    except ValueError:
        price_in = price_out = math.nan
    if not (0 <= price_in < math.inf and 0 <= price_out < math.inf):
        raise UnmaskError("--price is not two amounts; give a million tokens' price in and out, like 0.25,0.75.")
    return price_in, price_out


def _key(variable: str | None) -> str:
    if variable == "none":
        return ""
    key = os.environ.get(variable or KEY_VARIABLE, "").strip()
    if variable and not key:  # not echoed: it may be the key itself
        raise UnmaskError("--key-env names no variable that is set; give the name of the one that holds the key.")
    if not (key.isascii() and key.isprintable()):
        raise UnmaskError(f"{variable or KEY_VARIABLE} holds characters that no key has; copy the key again.")
    return key
