"""Items and blocks are free-form in the OpenAPI document, so here each of their values is spoilt in turn."""

import json
import random

import pytest

JUNK = [None, True, -1, 1e308, "", "\ud83d", [], [None], [[]], {}, {"type": []}, {"\ud83d": {}}]
TEXT = [{"type": "text", "text": "a"}]
OBJECT = {"type": "object", "properties": {"a": {"type": "boolean"}}}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
BODIES = {
    "/v1/responses": {
        "max_output_tokens": 1,
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": TEXT, "content": TEXT},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "namespace": "n", "name": "c", "input": "a"},
            {"type": "function_call_output", "call_id": "1", "output": TEXT},
        ],
        "tools": [{"type": "function", "name": "f"}, {"type": "namespace", "name": "n", "tools": [CUSTOM]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        "text": {"format": {"type": "json_schema", "description": "a", "schema": OBJECT}},
        "reasoning": {"summary": "auto"},
        "metadata": {"a": "b"},
    },
    "/v1/messages": {
        "max_tokens": 1,
        "system": TEXT,
        "messages": [
            {"role": "user", "content": [{"type": "document", "title": "a", "source": {"type": "text", "data": "a"}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": True}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, *TEXT]},
        ],
        "tools": [{"type": "custom", "name": "f", "input_schema": OBJECT}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
    },
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "a", "images": []},
            {"role": "assistant", "thinking": "a", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
            {"role": "tool", "tool_name": "f", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": OBJECT}}],
        "options": {"num_predict": 1, "seed": 1, "stop": ["a"], "repeat_penalty": 1.1, "mirostat": 0},
        "format": OBJECT,
        "think": False,
        "keep_alive": "5m",
    },
    "/v1/decisions": {
        "state": {"a": ["b"]},
        "questions": {
            "a": {"type": "noul", "instructions": "a", "criteria": {"true": "a"}},
            "b": {"type": "choice", "criteria": {"a": "a", "b": None}},
            "c": {"type": "score", "criteria": ["a", "b"]},
        },
    },
}


def spoilt(value, draw):
    """Copies of `value`, each with junk in one place."""
    yield from draw.sample(JUNK, 3)
    if isinstance(value, dict):
        yield from (value | {key: own} for key in value for own in spoilt(value[key], draw))
    elif isinstance(value, list):
        yield from ([*value[:at], own, *value[at + 1 :]] for at in range(len(value)) for own in spoilt(value[at], draw))


@pytest.mark.parametrize("path", BODIES)
def test_no_spoilt_value_is_a_server_error(path, scripted):
    assert scripted.http.post(path, json=BODIES[path]).status_code == 200
    for body in spoilt(BODIES[path], random.Random(0)):
        if isinstance(body, dict) and all(body.get(name, 1) == 1 for name in ("max_tokens", "max_output_tokens")):
            response = scripted.http.post(path, content=json.dumps(body))
            assert response.status_code in (200, 400, 404, 422), body
