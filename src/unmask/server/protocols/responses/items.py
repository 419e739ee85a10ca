"""The items of a Responses conversation, as chat's messages."""

from collections.abc import Sequence
from typing import Any

from unmask.errors import RequestError
from unmask.request import Json, Message, parse
from unmask.request.chat import MAX_CALLS, MAX_MESSAGES


def messages_of(items: Sequence[Json], earlier: int) -> list[Message]:
    """The first `earlier` items came from the store, so errors do not count them."""
    if len(items) > MAX_MESSAGES:
        raise RequestError(f"input may have at most {MAX_MESSAGES} items, with those before it; shorten it.", "input")
    messages: list[Message] = []
    for index, item in enumerate(items, -earlier):
        message = parse(Message, _as_message(item, index), within=f"input.{index}")
        if messages and _goes_on(messages[-1], message):
            message = _joined(messages.pop(), message)
        messages.append(message)
    return messages


def qualified(tool: Json) -> Any:
    """The model knows a tool in a namespace by both names."""
    name = tool.get("name")
    return f"{tool['namespace']}.{name}" if name and tool.get("namespace") else name


def _as_message(item: Json, index: int) -> Json:
    match kind := item.get("type", "message"):
        case "message":
            return {"role": item.get("role"), "content": item.get("content")}
        case "function_call":
            function = {"name": qualified(item), "arguments": item.get("arguments")}
            return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": function}]}
        case "custom_tool_call":
            custom = {"name": qualified(item), "input": item.get("input")}
            return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "custom": custom}]}
        case "function_call_output" | "custom_tool_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        case "reasoning":
            return {"role": "assistant", "reasoning_content": _text_of(item.get("content") or item.get("summary"))}
    raise RequestError(f"input.{index} is of type {kind!r:.60}, which is not available on this server.", "input")


def _text_of(parts: Any) -> str:
    texts = [part.get("text") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    return "\n".join(text for text in texts if isinstance(text, str))


def _goes_on(last: Message, message: Message) -> bool:
    """One turn of the assistant's is several items: its reasoning, its text and each call."""
    both_have_text = last.content and message.content
    return last.role == message.role == "assistant" and not both_have_text and not message.images


def _joined(last: Message, message: Message) -> Message:
    calls = [*last.tool_calls, *message.tool_calls]
    if len(calls) > MAX_CALLS:
        raise RequestError(f"input may have at most {MAX_CALLS} calls in a row.", "input")
    reasoning = message.reasoning_content or last.reasoning_content
    joined = {"content": last.content + message.content, "reasoning_content": reasoning, "tool_calls": calls}
    return last.model_copy(update=joined)
