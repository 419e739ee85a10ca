"""Ollama's routes about models. None of them changes what is on the disk."""

import hashlib
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

import unmask
from unmask.errors import RequestError
from unmask.library import names
from unmask.library.records import Card, rounded_count
from unmask.library.residents import Resident, Residents
from unmask.request import Fields, Json
from unmask.server.http.bodies import json_object
from unmask.server.protocols import routes
from unmask.server.protocols.ollama.writer import timestamp

API_VERSION = "0.12.11"  # the release of Ollama that has all these fields. Apps choose features by it
_FOR_EVER_S = 100 * 365 * 86400
_CAPABILITIES = {"chat": "tools", "thinking": "thinking", "images": "vision"}
_COMMANDS = {"pull": "unmask pull {}", "delete": "unmask rm {}", "create": "unmask pull FILE --name {}"}


class ShowBody(Fields):
    model: str | None = None
    name: str | None = None  # as older clients call it


def add_routes(app: FastAPI, models: Residents) -> None:
    @app.get("/api/version")
    async def version() -> Json:
        return {"version": API_VERSION, "unmask": unmask.__version__}

    @app.get("/api/tags")
    async def tags() -> Json:
        return {"models": [_listed(card) for card in models.cards()]}

    @app.get("/api/ps")
    async def running() -> Json:
        return {"models": [_running(resident) for resident in models.loaded]}

    async def show(_: Request, body: ShowBody) -> Response:
        card = routes.card_for(models, body.model or body.name)
        facts = {
            "general.architecture": card.family,
            "general.basename": card.name.rpartition("/")[2],
            "general.parameter_count": card.parameters,
            f"{card.family}.context_length": card.context,
            "unmask.decoding": card.decoding,
            "unmask.drafter": card.drafter,
        }
        return JSONResponse(_listed(card) | {"model_info": facts, "modelfile": "", "parameters": "", "template": ""})

    routes.post(app, "/api/show", ShowBody, show)
    for action in _COMMANDS:
        app.add_route(f"/api/{action}", _name_the_command, ["POST", "DELETE"])


async def _name_the_command(request: Request) -> Response:
    body = json_object(await request.body() or b"{}")
    model = names.in_command(str(body.get("model") or body.get("name") or ""))
    command = _COMMANDS[request.url.path.rpartition("/")[2]].format(model)
    raise RequestError(f"A request cannot change the library; run `{command}` on the server.", code="forbidden")


def _listed(card: Card) -> Json:
    capabilities = [theirs for ours, theirs in _CAPABILITIES.items() if ours in card.abilities]
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": timestamp(card.modified_at),
        "size": card.file_bytes,
        "digest": hashlib.sha256(card.fingerprint.encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf" if card.quantisation else "safetensors",
            "family": card.family,
            "families": [card.family],
            "parameter_size": rounded_count(card.parameters),
            "quantization_level": card.quantisation or card.weights,
        },
        "capabilities": ["completion", "insert", *capabilities],
    }


def _running(resident: Resident) -> Json:
    idle_s = 0 if resident.leases else time.monotonic() - resident.used_at
    size = resident.card.memory
    return _listed(resident.card) | {
        "size": size,
        "size_vram": size if resident.runtime.on_gpu else 0,
        "expires_at": timestamp(time.time() + min(resident.keep_alive_s, _FOR_EVER_S) - idle_s),
        "context_length": resident.card.context,
    }
