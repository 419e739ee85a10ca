"""What other servers define and this one lacks. None of it is ignored in silence."""

from typing import Any

from fastapi import FastAPI, Request

from unmask.errors import RequestError
from unmask.library.residents import Residents
from unmask.request import Json

# Each field has the values that ask for nothing. Null, false, zero and empty values never ask for anything.
_SHAPING_THE_CONTENT: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "background": (),
    "bad_words": (),
    "chat_template": (),
    "container": (),
    "conversation": (),
    "documents": (),
    "grammar_lazy": (),
    "grammar_triggers": (),
    "guided_whitespace_pattern": (),
    "logits_processors": (),
    "lora": (),
    "mcp_servers": (),
    "modalities": (["text"],),
    "n_indent": (),
    "n_probs": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "response_fields": (),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (),
}
TUNING_THE_SAMPLER: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "dry_multiplier": (),
    "dynatemp_range": (),
    "length_penalty": (1,),
    "mirostat": (),
    "repeat_last_n": (-1,),
    "samplers": (),
    "tfs_z": (1,),
    "top_a": (),
    "top_n_sigma": (-1,),
    "typical_p": (1,),
    "xtc_probability": (),
}
_ROUTES = (
    "assistants audio batches conversations embeddings files fine_tuning images messages/batches moderations realtime "
    "rerank responses/compact responses/{name}/cancel responses/{name}/input_items score threads vector_stores"
)
_OLLAMAS_ROUTES = "copy embed embeddings push"


def check(fields: Json) -> list[str]:
    """Refuses an unknown field that would shape the answer, and gives a warning for each that tunes the sampler."""
    refused = _asked(fields, _SHAPING_THE_CONTENT)
    if fields.get("web_search_options") is not None:  # an empty object switches it on
        refused.append("web_search_options")
    if refused:
        raise RequestError(f"{refused[0]} is not supported; leave it out.", refused[0], "unsupported_parameter")
    return [f"{name} is not applied: it is not supported." for name in _asked(fields, TUNING_THE_SAMPLER)]


def add_routes(app: FastAPI, _: Residents) -> None:
    async def refuse(request: Request) -> Any:
        raise RequestError(f"unmask writes text, and does not serve {request.url.path:.100}.", code="not_found")

    for route in _ROUTES.split():
        app.add_route(f"/v1/{route}", refuse, ["GET", "POST"])
        app.add_route(f"/v1/{route}/{{rest:path}}", refuse, ["GET", "POST"])
    for route in _OLLAMAS_ROUTES.split():
        app.add_route(f"/api/{route}", refuse, ["POST"])


def _asked(fields: Json, idle_values: dict[str, tuple[Any, ...]]) -> list[str]:
    return [name for name, idle in idle_values.items() if fields.get(name) and fields[name] not in idle]
