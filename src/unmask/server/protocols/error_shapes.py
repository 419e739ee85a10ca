"""An error in the shape and the words of the protocol that was spoken. They begin in OpenAI's chat shape."""

from unmask.errors import ContextLengthError
from unmask.request import Json

# What each protocol calls the fields of a chat request.
_RESPONSES_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}
_MESSAGES_NAMES = {
    "continue_final_message": "A prefill in messages",
    "response_format": "output_config.format",
}
_OLLAMA_NAMES = {
    "continue_final_message": "A last message of the assistant's",
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
    "response_format": "format",
}
_ANTHROPIC_KINDS = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def reshaped(path: str, cause: Exception, status: int, error: Json) -> tuple[int, Json]:
    """The status and the whole body."""
    if path.startswith("/v1/messages"):
        return status, _anthropics(cause, status, _renamed(error, _MESSAGES_NAMES))
    if path.startswith("/v1/responses"):
        return status, {"error": _renamed(error, _RESPONSES_NAMES)}
    if path.startswith("/api/"):
        return status, {"error": _renamed(error, _OLLAMA_NAMES)["message"]}
    if path == "/v1/decisions" and status == 400 and not error["code"]:
        place = ["body", *filter(None, [error["param"]])]
        return 422, {"error": error, "detail": [{"loc": place, "msg": error["message"], "type": "value_error"}]}
    return status, {"error": error}


def _renamed(error: Json, names: dict[str, str]) -> Json:
    ours = error["param"]
    if ours not in names:
        return error
    is_named = "_" in ours or error["message"].startswith(ours)  # "messages" is also just a word
    message = error["message"].replace(ours, names[ours], 1) if is_named else error["message"]
    return error | {"param": names[ours], "message": message}


def _anthropics(cause: Exception, status: int, error: Json) -> Json:
    """It has no `param`, so the message names the field."""
    message = error["message"]
    if isinstance(cause, ContextLengthError):  # agents read both numbers, and compact their history
        message = f"prompt is too long: {cause.tokens} tokens > {cause.context - 1} maximum"
    elif error["param"] and error["param"] not in message:
        message = f"{error['param']}: {message}"
    return {"type": "error", "error": {"type": _ANTHROPIC_KINDS.get(status, error["type"]), "message": message}}
