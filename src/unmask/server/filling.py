"""Filling blanks."""

from typing import ClassVar

from fastapi import FastAPI
from pydantic import ConfigDict

from unmask.answering import filling
from unmask.runtime import Runtime
from unmask.server.intake import generating
from unmask.server.wire import Body


class FillBody(filling.Fill, Body):
    model_config = ConfigDict(extra="allow")
    kind: ClassVar[str] = "text_completion"


def add_routes(app: FastAPI, runtime: Runtime) -> None:
    generating(app, runtime, "/v1/fill", FillBody, lambda body: filling.fill(runtime, body))
