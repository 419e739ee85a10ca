"""Requests that cost a server much, each at a usual size or at a multiple of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from unmask.loading.download import SMALL_MODEL

Body = dict[str, Any]

CHAT = "/v1/chat/completions"
HI: Body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": True}


class Costly(NamedTuple):
    route: str
    body: Callable[[int], Body]  # at so many times the usual size
    at_once: int = 1
    model: str = SMALL_MODEL


def _apply(times: int) -> Body:
    lines = [f"total_{n} = price_{n} * count_{n % 97}" for n in range(10_000 * times - 1)]
    marker = "# ... existing code ..."
    middle = len(lines) // 2
    update = [marker, *lines[middle - 2 : middle], "added = 1", *lines[middle : middle + 2], marker]
    tagged = {"original_code": "\n".join(lines), "update_snippet": "\n".join(update)}
    content = "\n".join(f"<|{tag}|>\n{text}\n<|/{tag}|>" for tag, text in tagged.items())
    return {"messages": [{"role": "user", "content": content}]}


def _properties(times: int) -> Body:
    schema = {"type": "object", "properties": {f"key_{n}": {"type": "string"} for n in range(450 * times)}}
    return {"prompt": "?", "max_tokens": 8, "structured_outputs": {"json": schema}}


def _history(times: int) -> Body:
    calls = [{"id": f"c{n}", "function": {"name": "f", "arguments": "{}"}} for n in range(256)]
    return {"messages": [*[{"role": "assistant", "tool_calls": calls}] * (150 * times), *HI["messages"]]}


def _blanks(times: int) -> Body:
    return {"text": " ".join(f"Shelf {n} holds ___." for n in range(10, 10 + 6 * times))}


def _block(times: int) -> Body:
    return HI | {"max_tokens": 32, "diffusion": {"block_length": 6 * times}}


# Ten times the usual size is close to a limit, or past it.
COSTLY = {
    "apply": Costly("/v1/apply/completions", _apply, at_once=8),
    "properties": Costly("/v1/completions", _properties, at_once=4),
    "history": Costly(CHAT, _history),
    "tokenize": Costly("/tokenize", lambda times: {"prompt": "春眠不觉晓处处闻啼鸟" * (41_943 * times)}),
    "blanks": Costly("/v1/fill", _blanks, model="smol-diffusion"),
    "block": Costly(CHAT, _block, model="smol-diffusion"),
    "stream": Costly(CHAT, lambda times: HI | {"max_tokens": 100 * times, "stream": True, "decoding": "plain"}),
}
