"""A request to the Responses API, and the chat request that it comes to."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from unmask.errors import RequestError
from unmask.request import ChatRequest, Fields, Json, Message, Schema, Text, at_most
from unmask.server.protocols.blocks import BlockBody
from unmask.server.protocols.responses.items import messages_of, qualified


class TextOptions(Fields):
    format: Schema = Field(default={"type": "text"})
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(Fields):
    effort: Literal["none", "instant", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Text | None = None


class ResponsesBody(BlockBody):
    input: list[Json] = Field(default=[], fail_fast=True)
    instructions: Text | None = None
    previous_response_id: Text | None = None
    store: bool = True
    max_output_tokens: int | None = Field(default=None, ge=1)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[Schema] = Field(default=[], max_length=256, fail_fast=True)
    tool_choice: Literal["auto", "required", "none"] | Schema = "auto"
    parallel_tool_calls: bool = True
    include: list[Text] = Field(default=[], max_length=64, fail_fast=True)
    top_logprobs: int = Field(default=0, ge=0, le=20)
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, a prompt that is too long is refused
    metadata: Annotated[dict[Text, Text], at_most(16)] = Field(default={})

    @field_validator("input", mode="before", json_schema_input_type=str | list[Json])
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def chat(self, items: Sequence[Json]) -> ChatRequest:
        """`items` are the whole conversation, which ends with `input`."""
        if (self.model_extra or {}).get("prompt"):
            raise RequestError(
                "Stored prompts are not supported; send instructions.", "prompt", "unsupported_parameter"
            )
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        form = self.text.format
        translated = {
            "messages": [*system, *messages_of(items, earlier=len(items) - len(self.input))],
            "max_tokens": self.max_output_tokens,
            "response_format": {"type": form.get("type"), "json_schema": form if "schema" in form else None},
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
            "tools": [*map(_as_chat_tool, self.declared())],
            "tool_choice": _as_chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
        }
        return self.as_chat(translated)

    def declared(self) -> Iterator[Json]:
        """The tools, with those of each namespace in its place."""
        for tool in self.tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    if not all(isinstance(member, dict) for member in members):
                        raise RequestError(f"The tools of the namespace {namespace:.60} must be objects.", "tools")
                    yield from (member | {"namespace": namespace} for member in members)
                case _:
                    yield tool


def _as_chat_tool(tool: Json) -> Json:
    """Chat has a tool's fields one level down, under its type. It refuses the hosted types by name."""
    kind = tool.get("type", "function")
    return {"type": kind, "custom" if kind == "custom" else "function": tool | {"name": qualified(tool)}}


def _as_chat_choice(choice: str | Json) -> str | Json:
    match choice:
        case str():
            return choice
        case {"type": "function" | "custom"}:
            return {"function": {"name": qualified(choice)}}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": [_as_chat_tool(tool) if isinstance(tool, dict) else tool for tool in tools]}
    raise RequestError(
        f"A tool_choice of type {choice.get('type')!r:.60} is not available on this server.", "tool_choice"
    )
