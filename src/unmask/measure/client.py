"""Sends one chat request and stamps what comes back. Whatever the endpoint does, it returns within a limit."""

import asyncio
import contextlib
import json
import math
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from unmask.errors import UnmaskError
from unmask.measure.endpoint import KEY_VARIABLE, Endpoint, name_apart
from unmask.measure.redaction import scrub, scrub_error, telling
from unmask.measure.sse import MAX_EVENT_BYTES, EventReader, Json, StreamError, error_message
from unmask.measure.timeline import ABORTED, Timeline

_MAX_CHARACTERS_A_TOKEN = 64
_MAX_CHARACTERS = 1 << 20  # where the request sets no budget
_FIRST_PAUSE_S = 0.5
_NEWER_BUDGET_FIELD = "max_completion_tokens"
_WITHHELD = f"{KEY_VARIABLE} goes to another machine only with --key-env {KEY_VARIABLE}"


@dataclass(frozen=True)
class RequestLimits:
    timeout_s: float = 600  # for a request, retries included
    stall_s: float = 120  # without an event; keep-alive comments are none
    retries: int = 2

    def __post_init__(self) -> None:
        if not (0 < self.timeout_s < math.inf and 0 < self.stall_s < math.inf):
            raise UnmaskError("--timeout or --stall is not a positive number of seconds.")


@dataclass
class Recording:
    timeline: Timeline = field(default_factory=Timeline)
    began: float = field(default_factory=time.perf_counter)
    seconds: float = 0  # from first sending the request: the user waits through retries too
    failure: str | None = None
    setbacks: Counter[str] = field(default_factory=Counter)  # every failed attempt by kind, and "retry"
    secrets: Sequence[str] = ()  # that the server was sent, and might quote


class _Setback(Exception):
    def __init__(self, kind: str, detail: str, retry: bool = False, after_s: float = 0) -> None:
        self.kind = kind
        self.detail = detail
        self.retry = retry
        self.after_s = after_s


class Client:
    def __init__(self, endpoint: Endpoint, limits: RequestLimits) -> None:
        self.endpoint = endpoint
        self._limits = limits
        self._secrets = endpoint.secrets
        key = {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        try:
            self.http = httpx.AsyncClient(
                base_url=endpoint.url,
                headers={"accept-encoding": "identity", **key},  # a compressor would hold chunks back
                timeout=None,
                # A new connection each time, and off the clock: reuse would favour whichever endpoint waits least.
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                trust_env=not endpoint.on_this_machine,
            )
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:  # not quoted: a proxy may hold a password
            remedy = "check ALL_PROXY, HTTP_PROXY, HTTPS_PROXY and SSL_CERT_FILE; a SOCKS proxy needs httpx[socks]"
            raise UnmaskError(f"The environment's proxy or certificates cannot be used; {remedy}.") from error

    async def find_model(self) -> str | None:
        """Its one model, or unmask's default. If it will not say, the first request will show what is wrong."""
        try:
            async with asyncio.timeout(self._patience_s), self.http.stream("GET", "models") as response:
                cards = json.loads(await _body(response))["data"]
                names = [str(card["id"]) for card in cards]
        except (TimeoutError, httpx.HTTPError, ValueError, LookupError, TypeError, RecursionError):
            return None
        if len(names) > 1 and cards[0].get("owned_by") != "unmask":
            some = error_message(", ".join(names).encode())
            raise UnmaskError(f"{self.endpoint.url} serves several models ({some}); name one with --model.")
        return names[0] if names else None

    async def ask(self, request: Json) -> Recording:
        endpoint = self.endpoint
        body = self.body(request)
        recording = await self._record(body)
        if "max_tokens" in body and _wants_newer_budget_field(recording):
            # The refusal is our doing, so it is neither on the clock nor a setback.
            body[_NEWER_BUDGET_FIELD] = body.pop("max_tokens")
            recording = await self._record(body)
            if not recording.failure:
                endpoint.budget_field = _NEWER_BUDGET_FIELD
        endpoint.served_model = scrub(recording.timeline.model, telling(self._secrets)) or endpoint.served_model
        endpoint.system_fingerprint = recording.timeline.fingerprint or endpoint.system_fingerprint
        return recording

    def body(self, request: Json) -> Json:
        """What is sent: the request, under the endpoint's `--extra`."""
        endpoint = self.endpoint
        fields = {"model": endpoint.model, "temperature": 0, "stream": True} | request
        budget = fields.pop("max_tokens", None)
        if endpoint.extra.get(_NEWER_BUDGET_FIELD) is None:
            fields["max_tokens" if "max_tokens" in endpoint.extra else endpoint.budget_field] = budget
        fields |= endpoint.extra
        if fields["stream"]:
            fields.setdefault("stream_options", {"include_usage": True})
        return {name: value for name, value in fields.items() if value is not None}

    async def _record(self, body: Json) -> Recording:
        recording = Recording(secrets=telling(self._secrets))
        try:
            async with asyncio.timeout(self._limits.timeout_s):
                await self._insist(body, recording)
        except TimeoutError:
            recording.setbacks["timeout"] += 1
            recording.failure = f"timeout: no whole answer in {self._limits.timeout_s:g} s"
        if recording.failure:
            recording.seconds = time.perf_counter() - recording.began
        return recording

    @property
    def _patience_s(self) -> float:
        return min(self._limits.stall_s, self._limits.timeout_s)

    async def _insist(self, body: Json, recording: Recording) -> None:
        for attempt in range(self._limits.retries + 1):
            try:
                return await self._attempt(body, recording)
            except _Setback as setback:
                recording.setbacks[setback.kind] += 1
                pause = max(setback.after_s, _FIRST_PAUSE_S * 2**attempt)
                late = time.perf_counter() + pause - recording.began > self._limits.timeout_s
                if not setback.retry or late or attempt == self._limits.retries:
                    recording.failure = f"{setback.kind}: {scrub_error(setback.detail, self._secrets)}"
                    break
                recording.setbacks["retry"] += 1
                await asyncio.sleep(pause)
        return None

    async def _attempt(self, body: Json, recording: Recording) -> None:
        async def start_clock(step: str, _: Any) -> None:
            if step.endswith("send_request_headers.started") and not recording.setbacks:
                recording.began = time.perf_counter()

        recording.timeline = Timeline(replacing=body.get("diffusing") is True)
        try:
            async with (
                asyncio.timeout(self._limits.stall_s) as stall,
                self.http.stream("POST", "chat/completions", json=body, extensions={"trace": start_clock}) as response,
            ):
                if not response.is_success:
                    raise await self._refusal(response)
                await self._read(response, _max_characters(body), recording, stall)
        except TimeoutError:
            raise _Setback("stall", f"nothing came for {self._limits.stall_s:g} s") from None
        except httpx.HTTPError as error:
            raise _Setback("connection", str(error) or type(error).__name__, retry=True) from None
        except StreamError as error:
            raise _Setback("stream", str(error)) from None

    async def _read(self, response: httpx.Response, limit: int, recording: Recording, stall: asyncio.Timeout) -> None:
        reader = EventReader()
        timeline = recording.timeline
        async with contextlib.aclosing(_as_stream(response)) as pieces:
            async for piece in pieces:
                recording.seconds = time.perf_counter() - recording.began
                for event in reader.feed(piece):
                    timeline.add(recording.seconds, event)
                    stall.reschedule(asyncio.get_running_loop().time() + self._limits.stall_s)
                if timeline.characters > limit:
                    raise _Setback("endless", f"the answer passed {limit} characters, far beyond its budget")
                if (timeline.finish_reason or "").lower() in ABORTED:
                    raise _Setback("aborted", f"the server ended the answer with {timeline.finish_reason!r}")
                if reader.done:
                    return
        if not timeline.finish_reason:
            raise _Setback("stream", "it ended before the answer did")

    async def _refusal(self, response: httpx.Response) -> _Setback:
        status = response.status_code
        said = scrub((await _body(response)).decode(errors="replace"), telling(self._secrets))  # before it is shortened
        detail = error_message(said.encode()) or response.reason_phrase
        if status in (401, 403) and self.endpoint.key_withheld:
            detail += f" ({_WITHHELD})"
        after = response.headers.get("retry-after", "")
        after_s = float(after) if after.isascii() and after.replace(".", "", 1).isdigit() else 0
        return _Setback(f"HTTP {status}", detail, retry=status in (408, 429) or status >= 500, after_s=after_s)


@contextlib.asynccontextmanager
async def connected(
    endpoints: Sequence[Endpoint], limits: RequestLimits, last_known: Mapping[str | bool, str | None] = {}
) -> AsyncIterator[list[Client]]:
    """Also settles each endpoint's model and name. `last_known` has models by place, for those that do not say."""
    async with contextlib.AsyncExitStack() as stack:
        clients = [Client(endpoint, limits) for endpoint in endpoints]
        for client in clients:
            await stack.enter_async_context(client.http)
            endpoint = client.endpoint
            if not endpoint.model and not endpoint.is_settled:
                endpoint.model = await client.find_model() or last_known.get(endpoint.place)
            endpoint.is_settled = True
        name_apart(endpoints)
        yield clients


def _wants_newer_budget_field(recording: Recording) -> bool:
    """True if the refusal names the newer field, or calls the older one unknown."""
    failure = (recording.failure or "").lower()
    is_unknown = "max_tokens" in failure and re.search("unsupported|not supported|unknown|unrecogni", failure)
    return failure.startswith(("http 400", "http 422")) and bool(_NEWER_BUDGET_FIELD in failure or is_unknown)


async def _as_stream(response: httpx.Response) -> AsyncGenerator[bytes]:
    """A reply that is not streamed reads as one event."""
    if "json" in response.headers.get("content-type", ""):
        yield b"data:" + b" ".join((await _body(response)).splitlines()) + b"\n\ndata:[DONE]\n\n"
    else:
        async for piece in response.aiter_bytes():
            yield piece


async def _body(response: httpx.Response) -> bytes:
    body = bytearray()
    async for piece in response.aiter_bytes():
        body += piece
        if len(body) > MAX_EVENT_BYTES:
            break
    return bytes(body)


def _max_characters(body: Json) -> int:
    budget = body.get(_NEWER_BUDGET_FIELD, body.get("max_tokens"))
    return _MAX_CHARACTERS_A_TOKEN * (budget + 1024) if isinstance(budget, int) else _MAX_CHARACTERS
