"""Typed questions about one state, as Mercury's decisions route takes them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from unmask.request.fields import Fields, Json, Text, at_most, plain_json
from unmask.request.settings import CacheSettings

MAX_QUESTIONS = 64
MAX_LABELS = 255


def _described(given: Any) -> Any:
    if not isinstance(given, str | dict | list):
        raise ValueError("it must be a text, an object or a list")
    return plain_json(given)


Described = Annotated[str | Json | list[Any], BeforeValidator(_described)]


class YesOrNo(Fields):
    model_config = ConfigDict(extra="forbid")

    true: Described = ""
    false: Described = ""


class NoulQuestion(Fields):
    type: Literal["noul"]
    instructions: Described = ""
    criteria: YesOrNo = YesOrNo()


class ChoiceQuestion(Fields):
    type: Literal["choice"]
    instructions: Described = ""
    criteria: Annotated[dict[Annotated[Text, Field(max_length=1024)], Described | None], at_most(MAX_LABELS)] = Field(
        min_length=1
    )


class ScoreQuestion(Fields):
    type: Literal["score"]
    instructions: Described = ""
    criteria: list[Described] = Field(min_length=1, max_length=10, fail_fast=True)


Question = NoulQuestion | ChoiceQuestion | ScoreQuestion


class DecisionRequest(CacheSettings):
    model_config = ConfigDict(extra="forbid")

    state: Described
    questions: Annotated[dict[Text, Annotated[Question, Field(discriminator="type")]], at_most(MAX_QUESTIONS)] = Field(
        min_length=1
    )
