"""Mercury's routes for code: fill in the middle, next edit and apply."""

from typing import ClassVar

from fastapi import FastAPI

from unmask import editing
from unmask.frontend.runtime import Runtime
from unmask.reply import Start
from unmask.request import Conversation, Text
from unmask.server.http.parsing import generating
from unmask.server.protocols.wire import Body


class FimBody(Body):
    kind: ClassVar[str] = "text_completion"

    prompt: Text
    suffix: Text = ""


class EditBody(Conversation, Body):
    kind: ClassVar[str] = "edit.completion"

    instruction: Text = ""


class ApplyBody(Conversation, Body):
    kind: ClassVar[str] = "apply.completion"


def add_routes(app: FastAPI, runtime: Runtime) -> None:
    def fim(body: FimBody) -> Start:
        return editing.fim(runtime, body.prompt, body.suffix, body)

    def edit(body: EditBody) -> Start:
        return editing.edit(runtime, editing.edit_of(body.messages, body.instruction), body, editing.FENCED)

    def apply(body: ApplyBody) -> Start:
        return editing.apply(runtime, editing.update_of(body.messages), body)

    generating(app, runtime, "/v1/fim/completions", FimBody, fim)
    generating(app, runtime, "/v1/edit/completions", EditBody, edit)
    generating(app, runtime, "/v1/apply/completions", ApplyBody, apply)
