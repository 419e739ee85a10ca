"""Brings a prompt up to an input length, with plain sentences that no cache has seen."""

import json
import random

from unmask.measure.sample import Count
from unmask.measure.sse import Json

_OPENING = "Background notes, which the question may not need:"
_WHEN = ["On Monday", "Last spring", "Before the storm", "In the third week", "After the audit", "Late one evening"]
_WHO = ["the harbour master", "a visiting engineer", "the school's cook", "two apprentices", "the town clerk"]
_DID = ["counted", "ordered", "repaired", "inspected", "returned", "labelled", "moved", "sold"]
_WHAT = ["oak barrels", "spare valves", "library books", "garden chairs", "copper pipes", "wool blankets", "lamps"]
_WHY = [
    "and wrote the total in the log",
    "although the road was closed",
    "because the old ones had worn out",
    "while the others went to lunch",
    "and sent the bill to the council",
    "which took longer than planned",
]


def input_tokens(request: Json, count: Count) -> int:
    """Of the messages' text. Each server's chat template adds some more."""
    contents = (message.get("content") or "" for message in request["messages"])
    return sum(count(content if isinstance(content, str) else json.dumps(content)) for content in contents)


def padded(request: Json, tokens: int, tag: int, count: Count) -> Json:
    """A prompt that is longer already stays whole."""
    dice = random.Random(tag)
    missing = tokens - input_tokens(request, count) - count(_OPENING)
    sentences = []
    while missing > 0:
        when, who, did, what, why = map(dice.choice, (_WHEN, _WHO, _DID, _WHAT, _WHY))
        sentences.append(f" {when} {who} {did} {dice.randint(2, 99)} {what}, {why}.")
        missing -= max(1, count(sentences[-1]))
    return opened_with(request, _OPENING + "".join(sentences)) if sentences else request


def opened_with(request: Json, text: str) -> Json:
    """Puts the text at the start of the system message, since many templates take only one."""
    first, *rest = request["messages"]
    if first["role"] != "system":
        return request | {"messages": [{"role": "system", "content": text}, first, *rest]}
    content = first.get("content") or ""
    joined = [{"type": "text", "text": text}, *content] if isinstance(content, list) else f"{text}\n\n{content}"
    return request | {"messages": [first | {"content": joined}, *rest]}
