"""A request to the Messages API, and the chat request that it comes to."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from unmask.request import ChatRequest, Fields, Function, Json, Message, Schema, Text, parse
from unmask.request.chat import MAX_MESSAGES
from unmask.server.protocols.blocks import BlockBody

# Claude Code opens its system prompt with this line. It differs in every request, so no prefix would ever be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Text | Annotated[list[Json], Field(fail_fast=True)]


class ClientTool(Function):
    parameters: Schema = Field(alias="input_schema")

    @model_validator(mode="before")
    @classmethod
    def _not_built_in(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "custom"):
            raise ValueError(f"the built-in tool {data['type']!r:.60} is not available on this server")
        return data


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: Text = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("it needs the name of the tool")
        return self


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = "summarized"


class OutputFormat(Fields):
    type: Literal["json_schema"]
    body: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "medium"
    format: OutputFormat | None = None


class MessagesBody(BlockBody):
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Text = ""
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: list[Annotated[Text, Field(max_length=256)]] = Field(default=[], max_length=64, fail_fast=True)
    top_k: int | None = Field(default=None, ge=-1)
    tools: list[ClientTool] = Field(default=[], max_length=256, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the beta had it

    @field_validator("system", mode="before")
    @classmethod
    def _as_one_text(cls, system: Any) -> Any:
        texts = [block.get("text") for block in system if isinstance(block, dict)] if isinstance(system, list) else None
        if texts is not None and len(texts) == len(system) and all(isinstance(text, str) for text in texts):
            system = "\n".join(map(str, texts))
        return _BILLING_LINE.sub("", system) if isinstance(system, str) else system

    def chat(self) -> ChatRequest:
        messages = [Message(role="system", content=self.system)] if self.system else []
        for index, turn in enumerate(self.messages):
            messages += (parse(Message, message, within=f"messages.{index}") for message in _messages_in(turn))
        choice = self.tool_choice
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        form = self.output_config.format or self.output_format
        translated = {
            "messages": messages,
            "continue_final_message": messages[-1].role == "assistant",
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences or None,
            "top_k": self.top_k,
            "tools": [{"function": tool.model_dump()} for tool in self.tools],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.body}},
        }
        return self.as_chat(translated | self._reasoning())

    def _reasoning(self) -> Json:
        if self.thinking is None:  # a program that did not ask reads `content[0].text`
            return {"include_reasoning": False}
        if self.thinking.type == "disabled":
            return {"reasoning_effort": "instant", "include_reasoning": False}
        return {
            "reasoning_effort": self.output_config.effort,
            "thinking_token_budget": self.thinking.budget_tokens,
            "include_reasoning": self.thinking.display != "omitted",
        }


def _messages_in(turn: InputMessage) -> Iterator[Json]:
    """Each result of a tool is a message of its own, before the rest of the turn."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    parts = []
    calls = []
    for block in turn.content:
        if block.get("type") == "tool_result":
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": _result(block)}
        elif block.get("type") == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input")}
            calls.append({"id": block.get("id"), "function": function})
        else:
            parts.append(_part(block))
    if parts or calls or not turn.content:
        yield {"role": turn.role, "content": parts, "tool_calls": calls}


def _result(block: Json) -> list[Any]:
    content = block.get("content") or []
    parts = [*map(_part, content)] if isinstance(content, list) else [{"type": "text", "text": content}]
    return [{"type": "text", "text": "Error:"}, *parts] if block.get("is_error") else parts


def _part(block: Any) -> Any:
    """As chat has it. Text and thinking are alike already, and chat refuses the rest by name."""
    match block:
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:{kind};base64,{data}"}
        case {"type": "image", "source": {"url": url}}:
            return {"type": "image_url", "image_url": url}
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            lines = (block.get("title"), block.get("context"), text)
            return {"type": "text", "text": "\n".join(str(line) for line in lines if line)}
    return block
