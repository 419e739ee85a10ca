"""Holds the connection of a reply that is not streamed and takes long."""

import asyncio
import json
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse

KEEP_ALIVE_S = 10.0
_SILENT_S = 25.0  # proxies and clients commonly give up after 30 or 60


async def json_when_ready(making: Coroutine[Any, Any, object], headers: Mapping[str, str]) -> Response:
    """JSON may begin with blank lines. They commit the status to 200, so they are put off as long as is safe."""
    made = asyncio.create_task(making)

    async def is_ready_within(seconds: float) -> bool:
        try:
            await asyncio.wait([made], timeout=seconds)
        except asyncio.CancelledError:
            made.cancel()
            raise
        return made.done()

    async def padded() -> AsyncIterator[str]:
        yield "\n"
        while not await is_ready_within(KEEP_ALIVE_S):
            yield "\n"
        yield json.dumps(made.result(), allow_nan=False, separators=(",", ":"))

    if await is_ready_within(_SILENT_S):
        return JSONResponse(made.result(), headers=headers)
    return StreamingResponse(padded(), headers=headers, media_type="application/json")
