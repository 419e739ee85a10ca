"""Turns a conversation, with its tools, format and reasoning effort, into an answer that is ready to start."""

import dataclasses
import json
from collections.abc import Callable, Sequence

from unmask.constraints import reasoning, tool_prompt
from unmask.constraints.call_formats import own_format, with_marks
from unmask.constraints.formats import format_of
from unmask.constraints.tools import Tools
from unmask.errors import RequestError
from unmask.frontend.generation import Generation
from unmask.frontend.prepare import Script, prompted
from unmask.frontend.runtime import Runtime
from unmask.loading.template import with_image_marks
from unmask.reply import Chunk, Reply, Running, Start, Wake
from unmask.request import Json, Message, Settings

_SUMMARY_REQUEST = "Summarise this reasoning in one or two sentences."
_SUMMARY_TOKENS = 96


def chat(runtime: Runtime, messages: Sequence[Message], settings: Settings) -> Start:
    if settings.echo:
        raise RequestError("echo needs a prompt rather than messages; leave it out.", "echo")
    urls = [url for message in messages for _, url in message.images]
    if urls and not runtime.checkpoint.architecture.takes_images:
        raise RequestError(f"{runtime.checkpoint.name} takes no images; send text alone.", "messages")
    form, tools = format_of(settings), Tools(settings)
    turns = [_turn(message) for message in messages]
    variables = reasoning.template_variables(settings.reasoning_effort)

    calls = None
    if tools.functions or any(message.tool_calls or message.role in ("tool", "function") for message in messages):
        calls = own_format(runtime.tokenizer)
        if calls is None or not tools.fit(calls):
            calls, turns = tool_prompt.FORMAT, tool_prompt.as_text(turns, tools.functions, tools.required)
        elif tools.functions:
            variables["tools"] = [{"type": "function", "function": own.model_dump()} for own in tools.functions]
    if form and form.instruction:
        asking = next((turn for turn in reversed(turns) if turn["role"] == "user"), turns[-1])
        asking["content"] += f"\n\n{form.instruction}"
    prompt = runtime.encode_chat(turns, **variables)
    prompt, images = runtime.backend.place_images(prompt, urls) if urls else (prompt, [])
    runtime.checked(prompt, "messages")

    if calls and tools.functions:
        grammar, calls = tools.grammar(runtime.vocabulary, with_marks(calls, runtime.vocabulary), form)
        warnings = [*tools.warnings, form.warning] if form and form.warning else tools.warnings
        script = Script(grammar, strict=form is not None, calls=calls, warnings=warnings)
    else:
        script = Script.of(runtime, form)

    if thought := reasoning.reasoning_for(runtime.tokenizer, prompt, settings.reasoning_effort):
        room = min(settings.max_tokens or runtime.context, runtime.context - len(prompt) - len(thought.prefill))
        if thought.prefill and thought.within(room) <= 0:
            warning = "reasoning_effort is not applied: the token budget leaves no room to reason."
            script = dataclasses.replace(script, warnings=[*script.warnings, warning])
        else:
            prompt, script = [*prompt, *thought.prefill], dataclasses.replace(script, reasoning=thought)

    start = prompted(runtime, prompt, settings, continues=False, script=script, images=images)
    return (lambda wake: _Summarised(runtime, start, wake)) if settings.reasoning_summary else start


def _turn(message: Message) -> Json:
    """A message as chat templates take it."""
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    turn = {
        "role": role,
        "content": with_image_marks(message.content, (at for at, _ in message.images)),
        **message.model_dump(include={"name", "tool_call_id"}, exclude_defaults=True),
    }
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": _decoded(call.function.arguments)},
            }
            for call in message.tool_calls
        ]
    return turn


def _decoded(arguments: str | Json) -> object:
    try:
        decoded = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        json.dumps(decoded, ensure_ascii=False).encode()
    except (ValueError, RecursionError):  # as from a call that was cut short
        return arguments
    return decoded


class _Summarised:
    """Holds a reply back until the model has summed up its own reasoning."""

    def __init__(self, runtime: Runtime, start: Callable[[Wake], Generation], wake: Wake) -> None:
        self._runtime, self._wake = runtime, wake
        self._answer = start(wake)
        self._summary: Running | None = None

    def drain(self) -> tuple[Chunk, Reply | None]:
        chunk, reply = self._answer.drain()
        if reply is None or not self._answer.thoughts or self._answer.request.cancelled:
            return chunk, reply
        self._summary = self._summary or self._summarise()
        summary = self._summary.drain()[1]
        return chunk, summary and dataclasses.replace(reply, reasoning_summary=summary.text.strip())

    def cancel(self) -> None:
        self._answer.cancel()
        if self._summary:
            self._summary.cancel()

    def _summarise(self) -> Running:
        thoughts = self._runtime.tokenizer.decode(self._answer.thoughts[-(self._runtime.context // 4) :])
        request = Message(role="user", content=f"{_SUMMARY_REQUEST}\n\n{thoughts}")
        settings = Settings(max_tokens=_SUMMARY_TOKENS, temperature=0, reasoning_effort="instant")
        return chat(self._runtime, [request], settings)(self._wake)
