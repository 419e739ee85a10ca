"""Filling blanks."""

from fastapi import FastAPI
from pydantic import ConfigDict

from unmask.frontend import blanks
from unmask.library.residents import Residents
from unmask.server.protocols.choices import Body, add_route
from unmask.server.protocols.completions import CompletionWriter


class FillBody(blanks.Fill, Body):
    model_config = ConfigDict(extra="allow")


def add_routes(app: FastAPI, models: Residents) -> None:
    add_route(app, models, "/v1/fill", FillBody, blanks.fill, CompletionWriter)
