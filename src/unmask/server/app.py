"""Puts the server together."""

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from unmask.errors import UnmaskError
from unmask.runtime import Runtime
from unmask.server import faults, routes


def create_app(runtime: Runtime) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="unmask", openapi_url=None)
    for kind in (UnmaskError, HTTPException, Exception):
        app.add_exception_handler(kind, faults.respond)
    routes.add_routes(app, runtime)

    @app.get("/health")
    async def health() -> Response:
        if not runtime.engine.alive:
            raise HTTPException(503, "The engine has stopped; restart the server.")
        return JSONResponse({"status": "ok"})

    return app
