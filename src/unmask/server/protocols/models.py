"""The list of models."""

import time
from datetime import UTC, datetime

from fastapi import FastAPI

from unmask.frontend import blanks
from unmask.frontend.decisions import can_decide
from unmask.frontend.runtime import Runtime
from unmask.request import Json
from unmask.server.protocols.routes import check_model

_SAMPLING = "temperature top_p top_k min_p seed stop presence_penalty frequency_penalty repetition_penalty logit_bias"


def add_routes(app: FastAPI, runtime: Runtime) -> None:
    card = _model_card(runtime)

    async def models() -> Json:
        return {"object": "list", "data": [card], "has_more": False, "first_id": card["id"], "last_id": card["id"]}

    async def model(asked: str) -> Json:
        check_model(runtime, asked)
        return card

    for route in ("", "/chat/completions", "/fim/completions", "/edit/completions"):
        app.get(f"/v1{route}/models")(models)
    app.get("/v1/models/{asked:path}")(model)


def _model_card(runtime: Runtime) -> Json:
    """With the fields of OpenAI's list, Anthropic's and Mercury's."""
    endpoints = [f"{kind}completions" for kind in ("chat.", "", "fim.", "edit.", "apply.")]
    endpoints += ["responses", "messages"]
    if not runtime.tokenizer.template.exists:
        endpoints = ["completions", "fim.completions"]
    endpoints += ["decisions"] * can_decide(runtime) + ["fill"] * blanks.can_fill(runtime)
    return {
        "id": runtime.checkpoint.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "unmask",
        "type": "model",
        "display_name": runtime.checkpoint.name,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "max_input_tokens": runtime.context - 1,
        "name": runtime.checkpoint.name,
        "context_length": runtime.context,
        "max_output_length": runtime.context - 1,
        "input_modalities": ["text", "image"] if runtime.checkpoint.architecture.takes_images else ["text"],
        "output_modalities": ["text"],
        "pricing": {"prompt": "0", "completion": "0"},
        "supported_endpoints": endpoints,
        "supported_features": ["tools", "json_mode", "structured_outputs"],
        "supported_sampling_parameters": _SAMPLING.split(),
        "decoding": runtime.decoding,
        "decodings": runtime.decodings,
    }
