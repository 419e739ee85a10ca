"""Turns a conversation, with its tools, format and reasoning effort, into an answer that is ready to start."""

import dataclasses
import json
from collections.abc import Callable, Sequence

from unmask.asking import Script, prompted
from unmask.errors import RequestError
from unmask.generation import Generation
from unmask.reply import Chunk, Reply, Running, Start, Wake
from unmask.request import Json, Message, Settings
from unmask.runtime import Runtime
from unmask.steering import reasoning, tools
from unmask.steering.formats import format_of

_SUMMARY_REQUEST = "Summarise this reasoning in one or two sentences."
_SUMMARY_TOKENS = 96


def chat(runtime: Runtime, messages: Sequence[Message], settings: Settings) -> Start:
    if settings.echo:
        raise RequestError("echo needs a prompt rather than messages; leave it out.", "echo")
    if any(message.images for message in messages):
        raise RequestError(f"{runtime.checkpoint.name} takes no images; send text alone.", "messages")
    form, functions = format_of(settings), tools.offered(settings)
    turns = [_turn(message) for message in messages]
    variables = reasoning.template_variables(settings.reasoning_effort)

    uses_tools = functions or any(message.tool_calls or message.role in ("tool", "function") for message in messages)
    own_format = tools.own_format(runtime.tokenizer) if uses_tools else None
    if uses_tools and not own_format:
        turns = _with_tools_as_text(
            turns, tools.described(functions, settings.tool_choice != "auto") if functions else ""
        )
    elif functions:
        variables["tools"] = [{"type": "function", "function": function.model_dump()} for function in functions]
    if form and form.instruction:
        asking = next((turn for turn in reversed(turns) if turn["role"] == "user"), turns[-1])
        asking["content"] += f"\n\n{form.instruction}"
    prompt = runtime.encode_chat(turns, **variables)

    if functions:
        calls = tools.with_marks(own_format or tools.DEFAULT_FORMAT, runtime.vocabulary)
        grammar, warnings = tools.calling_grammar(runtime.vocabulary, calls, settings, form)
        warnings += [form.warning] if form and form.warning else []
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

    start = prompted(runtime, prompt, settings, continues=False, script=script)
    return (lambda wake: _Summarised(runtime, start, wake)) if settings.reasoning_summary else start


def _turn(message: Message) -> Json:
    """A message as chat templates take it."""
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    turn = {
        "role": role,
        "content": message.content,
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


def _with_tools_as_text(turns: Sequence[Json], description: str) -> list[Json]:
    """For a template that knows only system, user and assistant."""
    plain: list[Json] = []
    for before, turn in zip([{"role": ""}, *turns], turns, strict=False):
        role, content = turn["role"], turn["content"]
        if "tool_calls" in turn:
            content = f"{content}\n{tools.written_out([call['function'] for call in turn['tool_calls']])}".lstrip()
        if role == "tool":
            role, content = "user", f"The function returned: {content}"
            if before["role"] == "tool":
                plain[-1]["content"] += f"\n{content}"
                continue
        plain.append({"role": role, "content": content})
    if description and plain[0]["role"] == "system":
        plain[0]["content"] += f"\n\n{description}"
    elif description:
        plain.insert(0, {"role": "system", "content": description})
    return plain


class _Summarised:
    """Holds a reply back until the model has summed up its own reasoning."""

    def __init__(self, runtime: Runtime, start: Callable[[Wake], Generation], wake: Wake) -> None:
        self._runtime, self._wake = runtime, wake
        self._answer = start(wake)
        self._summary: Running | None = None

    def drain(self) -> tuple[Chunk, Reply | None]:
        chunk, reply = self._answer.drain()
        if reply is None or not self._answer.thoughts or self._answer.job.cancelled:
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
