"""Answers from a running server."""

import json
import os
from typing import Any

import httpx

from unmask.cli.terminal.source import AnswerStream, Ending
from unmask.errors import UnmaskError
from unmask.frontend.deltas import ReasoningDelta
from unmask.measure.endpoint import KEY_VARIABLE, Endpoint
from unmask.measure.sse import Json, error_message, events
from unmask.model import Messages
from unmask.reply import Frame, FrameToken

_TIMEOUT = httpx.Timeout(600, connect=10)


class RemoteSource:
    def __init__(self, url: str, key: str | None, settings: dict[str, Any]) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            self._is_local = Endpoint(url=self._url).on_this_machine
        except httpx.InvalidURL as error:
            raise UnmaskError(f"Cannot reach {self._url} ({error}); check --url.") from error
        # The variable holds our own server's key, which another machine gets only through --api-key.
        key = (key or (os.environ.get(KEY_VARIABLE, "") if self._is_local else "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise UnmaskError("The API key holds characters that no key has; check --api-key and UNMASK_API_KEY.")
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        self.settings = {name: value for name, value in settings.items() if value not in (None, (), [])}

    def answer(self, messages: Messages, diffusing: bool) -> AnswerStream:
        streaming = {"stream": True, "stream_options": {"include_usage": True}, "diffusing": diffusing}
        body = json.dumps({"messages": messages, **streaming, **self.settings})
        route = f"{self._url}/v1/chat/completions"
        try:
            with (
                httpx.Client(timeout=_TIMEOUT, trust_env=not self._is_local) as client,  # a proxy would see the key
                client.stream("POST", route, content=body, headers=self._headers) as response,
            ):
                if not response.is_success:
                    said = error_message(response.read())
                    remedy = " Give its key with --api-key." * (response.status_code == httpx.codes.UNAUTHORIZED)
                    raise UnmaskError(f"{self._url} answered with status {response.status_code}: {said}{remedy}")
                yield from _read(response)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as error:
            raise UnmaskError(f"Cannot reach {self._url} ({error}); start unmask serve, or check --url.") from error
        except httpx.HTTPError as error:
            raise UnmaskError(f"{self._url} went away before the answer ended; check that it is running.") from error
        except (AttributeError, KeyError, TypeError) as error:
            raise UnmaskError(f"{self._url} does not answer as unmask does; check --url.") from error


def _read(response: httpx.Response) -> AnswerStream:
    closing: Json = {}
    reason = None
    for chunk in events(response.iter_bytes()):
        closing |= {name: value for name, value in chunk.items() if value}
        for choice in chunk["choices"]:
            reason = choice.get("finish_reason") or reason
            if thought := choice["delta"].get("reasoning_content"):
                yield ReasoningDelta(thought)
            text = choice["delta"].get("content") or ""
            yield _frame(text, chunk["diffusion_meta"]) if "diffusion_meta" in chunk else text
    if reason is None:
        raise httpx.ReadError("The stream was cut short.")
    passes = closing.get("timings", {}).get("forward_passes")
    yield Ending(closing["usage"]["completion_tokens"], passes, reason, closing.get("warning"))


def _frame(text: str, meta: Json) -> Frame:
    tokens = [FrameToken(token["text"], token["state"], token["confidence"], token["pass"]) for token in meta["tokens"]]
    return Frame(text, meta["diffusion_progress"], meta["pass"], meta["elapsed_ms"], meta["first"], tokens)
