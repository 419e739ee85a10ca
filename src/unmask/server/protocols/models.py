"""The list of models."""

import time

from fastapi import FastAPI

from unmask.frontend import blanks
from unmask.frontend.runtime import Runtime
from unmask.request import Json
from unmask.server.protocols.routes import check_model

_SAMPLING = "temperature top_p top_k min_p seed stop presence_penalty frequency_penalty repetition_penalty logit_bias"


def add_routes(app: FastAPI, runtime: Runtime) -> None:
    card = _model_card(runtime)

    async def models() -> Json:
        return {"object": "list", "data": [card]}

    async def model(asked: str) -> Json:
        check_model(runtime, asked)
        return card

    for route in ("", "/chat/completions", "/fim/completions", "/edit/completions"):
        app.get(f"/v1{route}/models")(models)
    app.get("/v1/models/{asked:path}")(model)


def _model_card(runtime: Runtime) -> Json:
    """With the fields of both OpenAI's list and Mercury's."""
    endpoints = [f"{kind}completions" for kind in ("chat.", "", "fim.", "edit.", "apply.")]
    if not runtime.tokenizer.template.exists:
        endpoints = ["completions", "fim.completions"]
    return {
        "id": runtime.checkpoint.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "unmask",
        "name": runtime.checkpoint.name,
        "context_length": runtime.context,
        "max_output_length": runtime.context - 1,
        "input_modalities": ["text", "image"] if runtime.checkpoint.architecture.takes_images else ["text"],
        "output_modalities": ["text"],
        "pricing": {"prompt": "0", "completion": "0"},
        "supported_endpoints": [*endpoints, "fill"] if blanks.can_fill(runtime) else endpoints,
        "supported_features": ["tools", "json_mode", "structured_outputs"],
        "supported_sampling_parameters": _SAMPLING.split(),
        "decoding": runtime.decoding,
        "decodings": runtime.decodings,
    }
