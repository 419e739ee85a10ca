"""Every failure, as a status and a body."""

import json
import logging

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from unmask.errors import RequestError, UnavailableError, UnmaskError
from unmask.request import Json
from unmask.server.http.request_log import HUNG_UP
from unmask.server.protocols.error_shapes import reshaped

logger = logging.getLogger(__name__)

_STATUS_OF_CODE = {
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "request_timeout": 408,
    "request_too_large": 413,
    "rate_limit_reached": 429,
}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "2"},
    503: {"retry-after": "2"},
}
_ROUTING = {404: "There is no such route; see /v1/chat/completions.", 405: "This route takes another HTTP method."}


def describe(error: Exception, path: str) -> tuple[int, Json]:
    """The status and the body, as the protocol of the route at `path` has them."""
    message = str(error)
    param = None
    code = None
    if isinstance(error, RequestError):
        status = _STATUS_OF_CODE.get(error.code or "", 400)
        param = error.param
        code = error.code
    elif isinstance(error, HTTPException):
        status = error.status_code
        message = _ROUTING.get(error.status_code, error.detail)
    else:
        status = 503 if isinstance(error, UnavailableError) else 500
        code = "server_error"
        if not isinstance(error, UnmaskError):
            logger.error("A request failed", exc_info=error)
            message = "The request failed inside the server; its log has the cause."
    kind = _KINDS.get(status, "invalid_request_error") if status < 500 else "server_error"
    return reshaped(path, error, status, {"message": message, "type": kind, "param": param, "code": code})


async def respond(request: Request, error: Exception) -> Response:
    status, body = describe(error, request.scope["path"])
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    return Response(json.dumps(body), status, headers, media_type="application/json")


async def hung_up(_: Request, __: Exception) -> Response:
    """Nobody reads this."""
    return Response(status_code=HUNG_UP)
