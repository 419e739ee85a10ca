"""Keeps keys out of results: those in `--extra`, and those that a server quotes back."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

HIDDEN = "[key]"

_SECRET_NAME = re.compile(r"(key|token|secret|passw(or)?d|auth|authorization|cookie|salt|signature|credential)s?$")
_SECRET_VALUE = re.compile(r"(sk|hf|gsk)[-_]\S{8,}|(Bearer|Basic) \S+")
_HARMLESS_NAME = re.compile(r"((bos|eos|pad|mask|stop)_?token|max_\w*token)s?$")
_PROMPT_FIELDS = ("messages", "tools", "response_format")  # their names are the user's own
_MIN_TELLING_CHARACTERS = 8


def redacted(value: Any, secret: bool = False) -> Any:
    """Request fields with every secret among them hidden, however deep."""
    if isinstance(value, dict):
        return {
            name: own if name in _PROMPT_FIELDS else redacted(own, secret or _names_a_secret(name))
            for name, own in value.items()
        }
    if isinstance(value, list):
        return [redacted(own, secret) for own in value]
    if isinstance(value, str) and (secret or _SECRET_VALUE.fullmatch(value)):
        return HIDDEN
    return value


def secrets_in(fields: Any) -> list[str]:
    return [secret.removeprefix("Bearer ") for secret in _hidden(fields, redacted(fields)) if secret]


def telling(secrets: Iterable[str]) -> list[str]:
    """Those to hide even in an answer. A short key, such as "none", may be an honest word there."""
    return [secret for secret in secrets if len(secret) >= _MIN_TELLING_CHARACTERS]


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def scrub_error(message: str, secrets: list[str]) -> str:
    """Also hides the start of a key, which is what a shortened message keeps."""
    message = scrub(message, secrets)
    for secret in secrets:
        message = re.sub(re.escape(secret[:_MIN_TELLING_CHARACTERS]) + r"[\w-]*", HIDDEN, message)
    return message


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.lower())) and not _HARMLESS_NAME.search(name.lower())


def _hidden(value: Any, shown: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
        shown = list(shown.values())
    if isinstance(value, list):
        for own, own_shown in zip(value, shown, strict=True):
            yield from _hidden(own, own_shown)
    elif value is not shown:
        yield value
