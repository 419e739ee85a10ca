"""Sends one chat request and stamps what comes back. Whatever the endpoint does, it returns within a limit."""

import asyncio
import contextlib
import json
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from unmask.errors import UnmaskError
from unmask.measure.endpoint import Endpoint, name_apart
from unmask.measure.sse import MAX_EVENT_BYTES, EventReader, Json, StreamError, error_message
from unmask.measure.timeline import Timeline

_MAX_CHARACTERS_A_TOKEN = 64
_MAX_CHARACTERS = 1 << 20  # where the request sets no budget
_FIRST_PAUSE_S = 0.5


@dataclass(frozen=True)
class RequestLimits:
    timeout_s: float = 600  # for a request, retries included
    stall_s: float = 120  # without an event; keep-alive comments are none
    retries: int = 2

    def __post_init__(self) -> None:
        if not (0 < self.timeout_s < math.inf and 0 < self.stall_s < math.inf):
            raise UnmaskError("A time limit is not a positive number of seconds; correct --timeout or --stall.")


@dataclass
class Recording:
    timeline: Timeline = field(default_factory=Timeline)
    began: float = field(default_factory=time.perf_counter)
    seconds: float = 0  # from first sending the request: the user waits through retries too
    failure: str | None = None
    setbacks: Counter[str] = field(default_factory=Counter)  # every failed attempt by kind, and "retry"


class _Setback(Exception):
    def __init__(self, kind: str, detail: str, retry: bool = False, after_s: float = 0) -> None:
        self.kind, self.detail, self.retry, self.after_s = kind, detail, retry, after_s


class Client:
    def __init__(self, endpoint: Endpoint, limits: RequestLimits) -> None:
        self.endpoint = endpoint
        self._limits = limits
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
        """The one model that it serves. If it will not say, the first request will show what is wrong."""
        try:
            async with asyncio.timeout(self._patience_s), self.http.stream("GET", "models") as response:
                names = [str(card["id"]) for card in json.loads(await _body(response))["data"]]
        except (TimeoutError, httpx.HTTPError, ValueError, LookupError, TypeError, RecursionError):
            return None
        if len(names) > 1:
            some = error_message(", ".join(names).encode())
            raise UnmaskError(f"{self.endpoint.url} serves several models ({some}); name one with --model.")
        return names[0] if names else None

    async def ask(self, request: Json) -> Recording:
        fields = {"model": self.endpoint.model, "temperature": 0, "stream": True} | request | self.endpoint.extra
        fields = {"stream_options": {"include_usage": True} if fields["stream"] else None} | fields
        body = {name: value for name, value in fields.items() if value is not None}
        recording = Recording()
        try:
            async with asyncio.timeout(self._limits.timeout_s):
                await self._insist(body, recording)
        except TimeoutError:
            recording.setbacks["timeout"] += 1
            recording.failure = f"timeout: no whole answer in {self._limits.timeout_s:g} s"
        if recording.failure:
            recording.seconds = time.perf_counter() - recording.began
            if self.endpoint.key:  # servers quote the keys that they refuse
                recording.failure = recording.failure.replace(self.endpoint.key, "[key]")
        self.endpoint.served_model = recording.timeline.model or self.endpoint.served_model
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
                    recording.failure = f"{setback.kind}: {setback.detail}"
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
                await self._read(response, _most_characters(body), recording, stall)
        except TimeoutError:
            raise _Setback("stall", f"nothing came for {self._limits.stall_s:g} s") from None
        except httpx.HTTPError as error:
            raise _Setback("connection", str(error) or type(error).__name__, retry=True) from None
        except StreamError as error:
            raise _Setback("stream", str(error)) from None

    async def _read(self, response: httpx.Response, most: int, recording: Recording, stall: asyncio.Timeout) -> None:
        reader, timeline = EventReader(), recording.timeline
        async with contextlib.aclosing(_as_stream(response)) as pieces:
            async for piece in pieces:
                recording.seconds = time.perf_counter() - recording.began
                for event in reader.feed(piece):
                    timeline.add(recording.seconds, event)
                    stall.reschedule(asyncio.get_running_loop().time() + self._limits.stall_s)
                if timeline.characters > most:
                    raise _Setback("endless", f"the answer passed {most} characters, far beyond its budget")
                if reader.done:
                    return
        if not timeline.finish_reason:
            raise _Setback("stream", "it ended before the answer did")

    async def _refusal(self, response: httpx.Response) -> _Setback:
        status, after = response.status_code, response.headers.get("retry-after", "")
        said = await _body(response)
        if self.endpoint.key:  # before the message is shortened, which could leave a part of it
            said = said.replace(self.endpoint.key.encode(), b"[key]")
        after_s = float(after) if after.isascii() and after.replace(".", "", 1).isdigit() else 0
        retry = status in (408, 429) or status >= 500
        return _Setback(f"HTTP {status}", error_message(said) or response.reason_phrase, retry, after_s)


@contextlib.asynccontextmanager
async def connected(endpoints: Sequence[Endpoint], limits: RequestLimits) -> AsyncIterator[list[Client]]:
    async with contextlib.AsyncExitStack() as stack:
        clients = [Client(endpoint, limits) for endpoint in endpoints]
        for client in clients:
            await stack.enter_async_context(client.http)
            client.endpoint.model = client.endpoint.model or await client.find_model()
        name_apart(endpoints)
        yield clients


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


def _most_characters(body: Json) -> int:
    budget = body.get("max_completion_tokens", body.get("max_tokens"))
    return _MAX_CHARACTERS_A_TOKEN * (budget + 1024) if isinstance(budget, int) else _MAX_CHARACTERS
