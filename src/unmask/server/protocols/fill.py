"""Filling blanks."""

from typing import ClassVar

from fastapi import FastAPI
from pydantic import ConfigDict

from unmask.frontend import blanks
from unmask.frontend.runtime import Runtime
from unmask.server.http.parsing import generating
from unmask.server.protocols.wire import Body


class FillBody(blanks.Fill, Body):
    model_config = ConfigDict(extra="allow")
    kind: ClassVar[str] = "text_completion"


def add_routes(app: FastAPI, runtime: Runtime) -> None:
    generating(app, runtime, "/v1/fill", FillBody, lambda body: blanks.fill(runtime, body))
