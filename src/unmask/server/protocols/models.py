"""The list of models."""

from datetime import UTC, datetime

from fastapi import FastAPI

from unmask.library.records import Card
from unmask.library.residents import Residents
from unmask.request import Json
from unmask.server.protocols.routes import card_for

_SAMPLING = "temperature top_p top_k min_p seed stop presence_penalty frequency_penalty repetition_penalty logit_bias"


def add_routes(app: FastAPI, models: Residents) -> None:
    async def listing() -> Json:
        cards = [_model_card(card) for card in models.cards()]
        return {
            "object": "list",
            "data": cards,
            "has_more": False,
            "first_id": cards[0]["id"],
            "last_id": cards[-1]["id"],
        }

    async def model(asked: str) -> Json:
        return _model_card(card_for(models, asked))

    for route in ("", "/chat/completions", "/fim/completions", "/edit/completions"):
        app.get(f"/v1{route}/models")(listing)
    app.get("/v1/models/{asked:path}")(model)


def _model_card(card: Card) -> Json:
    """With the fields of OpenAI's list, Anthropic's and Mercury's."""
    endpoints = [f"{kind}completions" for kind in ("chat.", "", "fim.", "edit.", "apply.")]
    endpoints += ["responses", "messages"]
    if "chat" not in card.abilities:
        endpoints = ["completions", "fim.completions"]
    endpoints += [name for name in ("decisions", "fill") if name in card.abilities]
    return {
        "id": card.name,
        "object": "model",
        "created": card.modified_at,
        "owned_by": "unmask",
        "type": "model",
        "display_name": card.name,
        "created_at": datetime.fromtimestamp(card.modified_at, UTC).isoformat(timespec="seconds"),
        "max_input_tokens": card.context - 1,
        "name": card.name,
        "context_length": card.context,
        "max_output_length": card.context - 1,
        "input_modalities": ["text", "image"] if "images" in card.abilities else ["text"],
        "output_modalities": ["text"],
        "pricing": {"prompt": "0", "completion": "0"},
        "supported_endpoints": endpoints,
        "supported_features": ["tools", "json_mode", "structured_outputs"],
        "supported_sampling_parameters": _SAMPLING.split(),
        "decoding": card.decoding,
        "decodings": card.decodings,
    }
