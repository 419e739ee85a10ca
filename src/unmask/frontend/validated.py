"""Where a grammar is looser than its schema, the finished answer is validated before anyone can act on it."""

import json
from dataclasses import replace

from unmask.errors import RequestError
from unmask.frontend.deltas import Delta, End, reply_in
from unmask.frontend.generation_request import OutputRules
from unmask.frontend.interface import Running
from unmask.reply import Reply, ToolCall
from unmask.request.tools import CUSTOM_INPUT


class Validated:
    """Calls are held back until the end, and then come whole. So do a custom tool's, whose input is no JSON."""

    def __init__(self, answer: Running, rules: OutputRules, opening: str) -> None:
        """`opening` is an echoed prompt."""
        self._opening = opening
        self._answer = answer
        self._form = rules.form
        self._tools = rules.tools

    def drain(self) -> list[Delta]:
        deltas = self._answer.drain()
        news: list[Delta] = [delta for delta in deltas if not isinstance(delta, ToolCall | End)]
        if (reply := reply_in(deltas)) is None:
            return news
        text = reply.text.removeprefix(self._opening)
        if self._form and reply.finish_reason == "stop" and (violation := self._form.violation(text)):
            raise _invalid(violation, self._form.param)
        calls = self._valid_calls(reply)
        return [*news, *calls, End(replace(reply, tool_calls=calls))]

    def cancel(self) -> None:
        self._answer.cancel()

    def _valid_calls(self, reply: Reply) -> list[ToolCall]:
        calls = []
        for call in reply.tool_calls:
            assert self._tools is not None
            if violation := self._tools.violation(call.name, call.arguments):
                if reply.finish_reason != "tool_calls" and call is reply.tool_calls[-1]:  # it was cut short
                    break
                raise _invalid(violation, "tools")
            if call.name in self._tools.custom:
                call = replace(call, type="custom", arguments=json.loads(call.arguments)[CUSTOM_INPUT])
            calls.append(call)
        return calls


def _invalid(violation: str, param: str) -> RequestError:
    return RequestError(
        f"{violation} No grammar can enforce that; ask again, or say it in the prompt.", param, "invalid_output"
    )
