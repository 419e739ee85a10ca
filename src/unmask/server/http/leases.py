"""A request holds its model until its last byte is sent, or its client is gone."""

import contextlib

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from unmask.library.residents import Resident, Residents
from unmask.server.http.preparation import unless_hung_up

_LEASES = "unmask.leases"


class EndingLeases:
    """Middleware. A route returns before its stream has begun, so it cannot end a lease itself."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as scope[_LEASES]:
            await self._app(scope, receive, send)


async def lease(request: Request, models: Residents, name: str) -> Resident:
    """For a request whose body has been read."""

    async def take() -> Resident:
        resident = await models.lease(name)
        request.scope[_LEASES].callback(models.release, resident)
        return resident

    return await (take() if models.is_ready(name) else unless_hung_up(request.receive, take()))
