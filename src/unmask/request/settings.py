"""How an answer is to be written. The same settings go with every kind of request."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from unmask.decoding.choose import Decoding, Effort
from unmask.request.fields import Fields, Json, Text, at_most
from unmask.request.formats import ResponseFormat, StructuredOutputs
from unmask.request.synonyms import with_our_names
from unmask.request.tools import NamedTool, Tool

_OTHER_EFFORTS = {"none": "instant", "minimal": "low", "xhigh": "high", "max": "high"}


class CacheSettings(Fields):
    cache_prompt: bool = True
    cache_salt: Text = Field(default="", max_length=256)  # prefixes are shared only under the same salt

    def caching(self) -> Json:
        """For the requests that are made on this one's behalf."""
        return self.model_dump(include={"cache_prompt", "cache_salt"})


class Settings(CacheSettings):
    model_config = ConfigDict(extra="forbid")

    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    n: int = Field(default=1, ge=1, le=16)
    stop: list[Annotated[Text, Field(max_length=256)]] = Field(default=[], max_length=64, fail_fast=True)
    stop_token_ids: list[int] = Field(default=[], max_length=64, fail_fast=True)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    temperature: float = Field(default=0.75, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], at_most(4096)] = Field(default={})

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    tools: list[Tool] = Field(default=[], max_length=256, fail_fast=True)
    tool_choice: Literal["auto", "required", "none"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(default=None, ge=0)
    include_reasoning: bool = True
    reasoning_summary: bool = False

    decoding: Decoding = "auto"
    diffusion: Json | None = None
    prediction: Text = ""

    diffusing: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    echo: bool = False
    skip_special_tokens: bool = True
    return_progress: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_our_names(cls, data: Any) -> Any:
        return with_our_names(data) if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _alternatives_imply_logprobs(self) -> Self:
        self.logprobs = self.logprobs or self.top_logprobs > 0
        return self

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _from_pairs(cls, bias: Any) -> Any:
        """llama.cpp's list of pairs, in which false bars a token."""
        if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
            return {str(token): -100 if value is False else value for token, value in bias}
        return bias

    @field_validator("response_format")
    @classmethod
    def _text_is_no_format(cls, form: ResponseFormat | None) -> ResponseFormat | None:
        return None if form and form.type == "text" else form

    @field_validator("reasoning_effort", mode="before")
    @classmethod
    def _known_effort(cls, effort: Any) -> Any:
        return _OTHER_EFFORTS.get(effort, effort) if isinstance(effort, str) else effort

    @field_validator("prediction", mode="before")
    @classmethod
    def _predicted_text(cls, prediction: Any) -> Any:
        return _text_of(prediction.get("content")) if isinstance(prediction, dict) else prediction


def _text_of(content: Any) -> Any:
    """Joins a list of text parts."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
        raise ValueError('each part must be like {"type": "text", "text": "..."}')
    return "".join(part["text"] for part in content)
