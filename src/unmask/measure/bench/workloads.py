"""What is asked. Speed depends on the text, so these are real questions, alike at every length."""

import math
from typing import Annotated

from pydantic import BaseModel, Field, create_model

from unmask.measure.sse import Json

_TOPICS = [
    "how a city gets clean drinking water",
    "what to consider before adopting an older dog",
    "how the printing press changed Europe",
    "why some database queries are slow",
    "how to plan a week of meals on a small budget",
    "what happens in the body during a long run",
    "how a small bakery can find new customers",
    "why the seasons differ between the hemispheres",
    "how to prepare for a first job interview",
    "what makes a suspension bridge stay up",
    "how to keep a vegetable garden alive in a dry summer",
    "why central banks raise interest rates",
    "how a message travels across the internet",
    "what a traveller should know about crossing Canada by train",
    "how to teach a child to read music",
    "why coral reefs matter to people on land",
    "how a team should review each other's code",
    "what life was like on a sailing ship",
    "how to settle a dispute with a neighbour",
    "what to check when buying a used bicycle",
]
_WORDS_A_TOKEN = 0.75
_TOKENS_A_POINT = 40
_TOOL = "save_notes"


class KeyPoint(BaseModel, extra="forbid"):
    title: str
    detail: str


def opening(tag: int) -> str:
    """Comes first in a prompt, so that no prefix cache has seen what follows it."""
    return f"{tag} is this conversation's number."


def request(workload: str, length: int, number: int, tag: int) -> Json:
    topic = _TOPICS[number % len(_TOPICS)]
    fields: Json = {"max_tokens": length}
    if workload == "prose":
        question = f"Explain {topic}. Write {_form(length)} of about {math.ceil(length * _WORDS_A_TOKEN)} words."
    else:
        fields["max_tokens"] += length + 128  # unlike prose, this is worthless if it is cut off
        schema = _notes(length).model_json_schema()
        points = f"exactly {_points(length)} points, each with a short title and one sentence of detail"
        if workload == "json":
            question = f"Explain {topic}. Reply in JSON with {points}."
            spec = {"name": "notes", "schema": schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": spec}
        else:
            question = f"Explain {topic}. Call {_TOOL} with {points}."
            spec = {"name": _TOOL, "description": "Saves notes for the user.", "parameters": schema, "strict": True}
            fields |= {"tools": [{"type": "function", "function": spec}], "tool_choice": "required"}
    system = f"{opening(tag)} You are a helpful assistant."
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": question}], **fields}


def _form(length: int) -> str:
    if length < 50:
        return "one sentence"
    return "a few paragraphs" if length < 1000 else "a long, detailed article"


def _points(length: int) -> int:
    return math.ceil(length / _TOKENS_A_POINT)


def _notes(length: int) -> type[BaseModel]:
    points = Annotated[list[KeyPoint], Field(min_length=_points(length), max_length=_points(length))]
    return create_model("Notes", __config__={"extra": "forbid"}, points=(points, ...))
