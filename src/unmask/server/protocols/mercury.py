"""Mercury's routes for code: fill in the middle, next edit and apply."""

from fastapi import FastAPI

from unmask import editing
from unmask.frontend.interface import Prepared
from unmask.frontend.runtime import Runtime
from unmask.library.residents import Residents
from unmask.request import Text
from unmask.server.protocols.chat import ChatBody, ChatWriter
from unmask.server.protocols.choices import Body, add_route
from unmask.server.protocols.completions import CompletionWriter


class FimBody(Body):
    prompt: Text
    suffix: Text = ""


class EditBody(ChatBody):
    instruction: Text = ""


class EditWriter(ChatWriter):
    kind = "edit.completion"


class ApplyWriter(ChatWriter):
    kind = "apply.completion"


def add_routes(app: FastAPI, models: Residents) -> None:
    add_route(app, models, "/v1/fim/completions", FimBody, _prepare_fim, CompletionWriter)
    add_route(app, models, "/v1/edit/completions", EditBody, _prepare_edit, EditWriter)
    add_route(app, models, "/v1/apply/completions", ChatBody, _prepare_apply, ApplyWriter)


def _prepare_fim(runtime: Runtime, body: FimBody) -> Prepared:
    return editing.fim(runtime, body.prompt, body.suffix, body)


def _prepare_edit(runtime: Runtime, body: EditBody) -> Prepared:
    return editing.edit(runtime, editing.edit_of(body.messages, body.instruction), body, editing.FENCED)


def _prepare_apply(runtime: Runtime, body: ChatBody) -> Prepared:
    return editing.apply(runtime, editing.update_of(body.messages), body)
